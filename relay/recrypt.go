package relay

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/outbox/keyring"
)

// recrypt returns the batch as the sink is to see it, and gives an outcome to
// each message that cannot be made so. The source's copy stays as it is, for a
// retry or a dead letter.
func (r *route) recrypt(ctx context.Context, batch []Message, outcomes []error) []Message {
	if r.Decrypt == nil && r.Encrypt == nil {
		return batch
	}
	start := time.Now()
	batch = slices.Clone(batch)
	for i := range batch {
		if outcomes[i] == nil {
			outcomes[i] = r.recryptOne(ctx, &batch[i])
		}
	}
	r.observe(PhaseEncrypt, len(batch), time.Since(start))
	return batch
}

func (r *route) recryptOne(ctx context.Context, m *Message) error {
	m.Headers = maps.Clone(m.Headers)
	if r.Decrypt != nil {
		plain, err := r.Decrypt.Open(m.ID, m.Headers, m.Payload)
		if errors.Is(err, keyring.ErrUnknownKey) {
			return Unavailable(err)
		} else if err != nil {
			return Reject(err)
		}
		m.Payload = plain
		delete(m.Headers, keyring.Header)
	}
	if r.Encrypt != nil {
		sealed := outbox.Message{ID: m.ID, Headers: m.Headers, Payload: m.Payload}
		// A message that is sealed already fails. If they all are, the route waits.
		if err := r.Encrypt.Seal(ctx, &sealed); err != nil {
			return err
		}
		m.Headers, m.Payload = sealed.Headers, sealed.Payload
	}
	return nil
}
