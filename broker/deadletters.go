package broker

import (
	"context"
	"errors"
	"iter"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/internal/admintx"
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

const (
	// listBatch and exhumeBytes bound a statement's result, and the payloads that one transaction copies.
	listBatch   = 100
	exhumeBytes = 32 << 20

	// A probe per seq, as "seq = ANY (...)" may be planned as a filter on the whole queue.
	describeDeadSQL = `SELECT seq, id, coalesce(subject, queue), coalesce(key, ''), headers, octet_length(payload), error,
			attempts, holds_key, created_at, died_at, CASE WHEN $3::boolean THEN payload END
		FROM unnest($2::bigint[]) WITH ORDINALITY AS s(wanted, n),
			LATERAL (SELECT * FROM @schema@.dead_letters WHERE queue = $1::text AND seq = s.wanted OFFSET 0) d ORDER BY s.n`
	exhumeSQL = `SELECT @schema@._exhume($1::text, $2::bigint[], $3::boolean)`
)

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
func (b *Broker) CountDead(ctx context.Context, filter DeadFilter) (count int64, err error) {
	err = b.scanDead(ctx, filter, batchLimits{count: adminBatch}, func(_ string, seqs []int64) error {
		count += int64(len(seqs))
		return nil
	})
	return count, err
}

// Redrive puts the matching dead letters back in their queues with a full set of
// attempts, and returns how many. They keep their ids, and pass through no binding.
// One that holds its key goes first in that key; the others go to the back.
//
// It commits in batches, so after an error the count says how far it got. A message
// that dies again meanwhile is not redriven twice.
func (b *Broker) Redrive(ctx context.Context, filter DeadFilter) (int64, error) {
	return b.exhume(ctx, "redrive dead letters", filter, true)
}

// PruneDead deletes the matching dead letters for good, frees the keys that they
// hold, and returns how many. The zero filter matches all of them.
//
// It commits in batches, so after an error the count says how far it got.
func (b *Broker) PruneDead(ctx context.Context, filter DeadFilter) (int64, error) {
	return b.exhume(ctx, "prune dead letters", filter, false)
}

func (b *Broker) exhume(ctx context.Context, step string, filter DeadFilter, redrive bool) (total int64, err error) {
	err = b.scanDead(ctx, filter, batchLimits{count: adminBatch, bytes: exhumeBytes}, func(queue string, seqs []int64) error {
		var removed int64
		err := b.write(ctx, step, func(tx admintx.Tx) error {
			return tx.QueryRow(ctx, exhumeSQL, queue, seqs, redrive).Scan(&removed)
		})
		if err == nil {
			total += removed
		}
		return err
	})
	return total, err
}

func (b *Broker) describeDead(ctx context.Context, filter DeadFilter, payloads bool) iter.Seq2[DeadLetter, error] {
	limits := batchLimits{count: listBatch}
	if payloads {
		limits.bytes = exhumeBytes / 8
	}
	return func(yield func(DeadLetter, error) bool) {
		stopped := errors.New("the loop ended")
		err := b.scanDead(ctx, filter, limits, func(queue string, seqs []int64) error {
			var letters []DeadLetter
			err := b.read(ctx, "read dead letters", func(tx admintx.Tx) (err error) {
				letters, err = pgx.CollectRows(tx.Query(ctx, describeDeadSQL, queue, seqs, payloads), scanDeadLetter(queue))
				return err
			})
			for _, letter := range letters {
				if !yield(letter, nil) {
					return stopped
				}
			}
			return err
		})
		if err != nil && !errors.Is(err, stopped) {
			yield(DeadLetter{}, err)
		}
	}
}

func scanDeadLetter(queue string) pgx.RowToFunc[DeadLetter] {
	return func(row pgx.CollectableRow) (DeadLetter, error) {
		d, at := DeadLetter{Queue: queue}, deadPosition{queue: queue}
		err := row.Scan(&at.seq, &d.ID, &d.Subject, &d.Key, &d.Headers, &d.PayloadBytes, &d.Error,
			&d.Attempts, &d.HoldsKey, &d.PublishedAt, &d.DiedAt, &d.Payload)
		d.Cursor = at.String()
		return d, err
	}
}
