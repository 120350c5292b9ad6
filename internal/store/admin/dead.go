package admin

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
)

// DeadLetter is a row of dead_letters.
type DeadLetter struct {
	DeadPosition
	ID, Subject, Key    string
	Headers             map[string]string
	PayloadBytes        int
	Error               string
	Attempts            int
	HoldsKey            bool
	PublishedAt, DiedAt time.Time
	Payload             []byte
}

const (
	// listBatch and listBytes bound a statement's result.
	listBatch = 100
	listBytes = 4 << 20
	// redriveBytes bounds the payloads that one transaction copies.
	redriveBytes = 32 << 20
)

const (
	// A probe of the primary key per seq, as "seq = ANY (...)" may be planned as a filter on the whole queue.
	describeDeadSQL = `SELECT queue, seq, id, coalesce(subject, queue), coalesce(key, ''), headers, octet_length(payload), error,
			attempts, holds_key, created_at, died_at, CASE WHEN $3::boolean THEN payload END
		FROM unnest($2::bigint[]) WITH ORDINALITY AS s(wanted, n),
			LATERAL (SELECT * FROM @schema@.dead_letters WHERE queue = $1::text AND seq = s.wanted OFFSET 0) d ORDER BY s.n`
	// removeDeadSQL takes the queue lock. Its last parameter says whether to redrive.
	removeDeadSQL = `SELECT @schema@._remove_dead($1::text, $2::bigint[], $3::boolean)`
)

// CountDead counts the matching dead letters by reading through them.
func (db *DB) CountDead(ctx context.Context, filter DeadFilter) (count int64, err error) {
	err = db.scanDead(ctx, filter, batchLimits{count: batchRows}, func(_ string, seqs []int64) error {
		count += int64(len(seqs))
		return nil
	})
	return count, err
}

// ReadDead calls yield with each matching dead letter, outside any transaction, until it returns false.
func (db *DB) ReadDead(ctx context.Context, filter DeadFilter, payloads bool, yield func(DeadLetter) bool) error {
	limits := batchLimits{count: listBatch}
	if payloads {
		limits.bytes = listBytes
	}
	stopped := errors.New("the loop ended")
	err := db.scanDead(ctx, filter, limits, func(queue string, seqs []int64) error {
		var letters []DeadLetter
		err := db.read(ctx, func(tx transaction) (err error) {
			letters, err = pgx.CollectRows(tx.query(ctx, describeDeadSQL, queue, seqs, payloads), pgx.RowToStructByPos[DeadLetter])
			return err
		})
		if err != nil {
			return err
		}
		for _, letter := range letters {
			if !yield(letter) {
				return stopped
			}
		}
		return nil
	})
	if errors.Is(err, stopped) {
		return nil
	}
	return err
}

// Redrive puts the matching dead letters back in their queues. The count holds after an error too.
func (db *DB) Redrive(ctx context.Context, filter DeadFilter) (int64, error) {
	return db.removeDead(ctx, filter, true)
}

// PruneDead deletes the matching dead letters. The count holds after an error too.
func (db *DB) PruneDead(ctx context.Context, filter DeadFilter) (int64, error) {
	return db.removeDead(ctx, filter, false)
}

func (db *DB) removeDead(ctx context.Context, filter DeadFilter, redrive bool) (total int64, err error) {
	err = db.scanDead(ctx, filter, batchLimits{count: batchRows, bytes: redriveBytes}, func(queue string, seqs []int64) error {
		var removed int64
		err := db.write(ctx, func(tx transaction) error {
			return tx.queryRow(ctx, removeDeadSQL, queue, seqs, redrive).Scan(&removed)
		})
		if err == nil {
			total += removed
		}
		return err
	})
	return total, err
}
