// Package decrypt opens the payloads that a key ring sealed, before a handler sees them.
//
// A message whose key the ring lacks is postponed, and spends no attempt.
// One that does not decrypt goes to the dead letters, where it stays sealed. One
// that was never sealed passes through.
package decrypt

import (
	"context"
	"errors"
	"maps"

	"github.com/postern-outbox/postern/outbox/keyring"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/subscriber/internal/batchmap"
)

// Middleware decrypts for a [subscriber.Handler].
func Middleware(ring *keyring.Ring) subscriber.Middleware {
	return func(next subscriber.Handler) subscriber.Handler {
		return func(ctx context.Context, m *subscriber.Message) error {
			opened, err := open(ring, m)
			if err != nil {
				return err
			}
			return next(ctx, opened)
		}
	}
}

// Batch decrypts for a [subscriber.BatchHandler].
func Batch(ring *keyring.Ring, next subscriber.BatchHandler) subscriber.BatchHandler {
	return func(ctx context.Context, batch []*subscriber.Message) []error {
		return batchmap.Handle(batch,
			func(m *subscriber.Message) string { return m.Key },
			func(m *subscriber.Message) (*subscriber.Message, error) { return open(ring, m) },
			func(opened []*subscriber.Message) []error { return next(ctx, opened) })
	}
}

// open returns a copy, so that hooks and outer middleware never see the plain text.
func open(ring *keyring.Ring, m *subscriber.Message) (*subscriber.Message, error) {
	payload, err := ring.Open(m.ID, m.Headers, m.Payload)
	switch {
	case errors.Is(err, keyring.ErrUnknownKey):
		return nil, subscriber.Pause(0, err)
	case err != nil:
		return nil, subscriber.Reject(err)
	}
	opened := *m
	opened.Payload, opened.Headers = payload, maps.Clone(m.Headers)
	delete(opened.Headers, keyring.Header)
	return &opened, nil
}
