package broker

import (
	"context"
	"iter"
	"time"

	"github.com/postern-outbox/postern/internal/store/admin"
)

// DeadLetter is a message that was rejected or ran out of attempts.
type DeadLetter struct {
	ID, Queue, Subject, Key string
	Headers                 map[string]string
	// Payload is nil in what [Broker.ListDead] yields.
	Payload      []byte
	PayloadBytes int
	// Error is the text of the last failure.
	Error    string
	Attempts int
	// HoldsKey means that later messages of Key wait until this one is redriven or pruned.
	HoldsKey            bool
	PublishedAt, DiedAt time.Time
	// Cursor is for [DeadFilter.After]. Its form may change.
	Cursor string
}

// ListDead yields the matching dead letters without their payloads, by queue and
// then in publishing order. It reads them in batches and holds no connection while
// the loop's body runs. An error ends the sequence.
func (b *Broker) ListDead(ctx context.Context, filter DeadFilter) iter.Seq2[DeadLetter, error] {
	return b.describeDead(ctx, filter, false)
}

// ReadDead is [Broker.ListDead] with payloads.
func (b *Broker) ReadDead(ctx context.Context, filter DeadFilter) iter.Seq2[DeadLetter, error] {
	return b.describeDead(ctx, filter, true)
}

// CountDead counts the matching dead letters exactly, by reading through them.
func (b *Broker) CountDead(ctx context.Context, filter DeadFilter) (int64, error) {
	return b.onDead(ctx, "count dead letters", filter, b.admin.CountDead)
}

// Redrive puts the matching dead letters back in their queues with a full set of
// attempts, and returns how many. They keep their ids, and pass through no binding.
// One that holds its key goes first in that key; the others go to the back.
//
// It commits in batches, so after an error the count says how far it got. A message
// that dies again meanwhile is not redriven twice.
func (b *Broker) Redrive(ctx context.Context, filter DeadFilter) (int64, error) {
	return b.onDead(ctx, "redrive dead letters", filter, b.admin.Redrive)
}

// PruneDead deletes the matching dead letters for good, frees the keys that they
// hold, and returns how many. The zero filter matches all of them.
//
// It commits in batches, so after an error the count says how far it got.
func (b *Broker) PruneDead(ctx context.Context, filter DeadFilter) (int64, error) {
	return b.onDead(ctx, "prune dead letters", filter, b.admin.PruneDead)
}

func (b *Broker) onDead(ctx context.Context, step string, filter DeadFilter, call func(context.Context, admin.DeadFilter) (int64, error)) (int64, error) {
	parsed, err := filter.parse()
	if err != nil {
		return 0, err
	}
	count, err := call(ctx, parsed)
	return count, b.explain(ctx, step, err)
}

func (b *Broker) describeDead(ctx context.Context, filter DeadFilter, payloads bool) iter.Seq2[DeadLetter, error] {
	return func(yield func(DeadLetter, error) bool) {
		parsed, err := filter.parse()
		if err == nil {
			err = b.explain(ctx, "read dead letters", b.admin.ReadDead(ctx, parsed, payloads, func(d admin.DeadLetter) bool {
				return yield(DeadLetter{
					ID: d.ID, Queue: d.Queue, Subject: d.Subject, Key: d.Key, Headers: d.Headers, Payload: d.Payload, PayloadBytes: d.PayloadBytes,
					Error: d.Error, Attempts: d.Attempts, HoldsKey: d.HoldsKey, PublishedAt: d.PublishedAt, DiedAt: d.DiedAt, Cursor: deadCursor(d.DeadPosition),
				}, nil)
			}))
		}
		if err != nil {
			yield(DeadLetter{}, err)
		}
	}
}
