// Package keyring encrypts payloads with AES-256-GCM. Pass [Ring.Seal] to a
// publisher as its last hook; package subscriber/decrypt is the other side.
//
// A sealed message names its key in the header [Header]. Its payload is
//
//	0x01 | 12-byte random nonce | ciphertext | 16-byte tag
//
// with the message's id as associated data, so that it cannot pass for another
// message's. Subject, key and headers stay readable. As nonces are random, replace
// a key before it has sealed four billion messages.
package keyring

import (
	"context"
	"crypto/cipher"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/postern-outbox/postern/outbox"
)

// Header holds the id of the key that sealed a message.
const Header = "Encryption-Key-Id"

const version = 1

var (
	// ErrUnknownKey means that a message was sealed with a key that the ring lacks.
	ErrUnknownKey = errors.New("unknown encryption key")
	// ErrCorrupt means that a message was changed after it was sealed.
	ErrCorrupt = errors.New("the payload does not decrypt")
)

// Ring seals with its first key and opens with any. It is safe for concurrent use.
//
// To rotate, add the new key last in every process, then move it to the front.
// Drop the old one when no message, dead letters included, is sealed with it.
type Ring struct {
	keys atomic.Pointer[keys]
}

type keys struct {
	sealing string
	byID    map[string]cipher.AEAD
}

var errEmpty = errors.New("the key ring is empty; make it with keyring.Parse or keyring.Load")

// Replace gives r the keys of next, so that a running process can rotate.
func (r *Ring) Replace(next *Ring) { r.keys.Store(next.keys.Load()) }

// Seal encrypts m's payload into a new slice and sets [Header]. It is an [outbox.Hook].
func (r *Ring) Seal(_ context.Context, m *outbox.Message) error {
	k := r.keys.Load()
	switch _, sealed := m.Headers[Header]; {
	case k == nil:
		return errEmpty
	case m.ID == "":
		return errors.New("a message needs an id to be sealed")
	case sealed:
		return fmt.Errorf("the message has the header %s, so it is sealed already; seal it once", Header)
	}
	aead := k.byID[k.sealing]
	envelope := append(make([]byte, 0, 1+len(m.Payload)+aead.Overhead()), version)
	m.Payload = aead.Seal(envelope, nil, m.Payload, []byte(m.ID))
	if m.Headers == nil {
		m.Headers = map[string]string{}
	}
	m.Headers[Header] = k.sealing
	return nil
}

// Open returns the payload that was sealed, and changes none of its arguments. A
// payload without [Header] is returned as it is, so that encryption can be turned
// on for a queue in use. The error wraps [ErrUnknownKey] or [ErrCorrupt].
func (r *Ring) Open(id string, headers map[string]string, payload []byte) ([]byte, error) {
	keyID, sealed := headers[Header]
	switch {
	case !sealed:
		return payload, nil
	// No key could cure these two, so they must not stop a queue as a missing key does.
	case !validID(keyID):
		return nil, fmt.Errorf("%w: its header %s is not a key id", ErrCorrupt, Header)
	case len(payload) == 0 || payload[0] != version:
		return nil, fmt.Errorf("%w: it does not start like a sealed payload", ErrCorrupt)
	}
	var aead cipher.AEAD
	if k := r.keys.Load(); k != nil {
		aead = k.byID[keyID]
	}
	if aead == nil {
		return nil, fmt.Errorf("%w %q; add it to the key ring", ErrUnknownKey, keyID)
	}
	plain, err := aead.Open([]byte{}, nil, payload[1:], []byte(id))
	if err != nil {
		return nil, fmt.Errorf("%w: it or its id was changed, or key %q is not the one that sealed it", ErrCorrupt, keyID)
	}
	return plain, nil
}
