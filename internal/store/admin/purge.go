package admin

import (
	"context"
)

// reapSQL and purgeSQL take the queue lock. expiredSQL walks leases_expiry, and the others a primary key.
const (
	// Without a subscriber nobody ends the leases of a process that died, and
	// their messages would outlive the purge.
	expiredSQL = `SELECT ARRAY(SELECT token FROM @schema@.leases WHERE queue = $1::text AND expires_at <= now())`
	reapSQL    = `SELECT @schema@._reap($1::text, $2::bigint[], '{}', @schema@._lock_queue($1::text))`
	lastSeqSQL = `SELECT coalesce((SELECT seq FROM @schema@.messages WHERE queue = $1::text ORDER BY seq DESC LIMIT 1), 0)`
	purgeSQL   = `SELECT removed, last FROM @schema@._purge($1::text, $2::bigint, $3::bigint, $4::integer)`
)

// Purge deletes the messages that wait in the queue as it begins. The count holds after an error too.
func (db *DB) Purge(ctx context.Context, queue string) (total int64, err error) {
	if err := db.requireVisible(ctx, queue); err != nil {
		return 0, err
	}
	upto, err := db.lastSeq(ctx, queue)
	if err != nil {
		return 0, err
	}
	if err := db.endExpiredLeases(ctx, queue); err != nil {
		return 0, err
	}
	var purging steps
	for after := new(int64); err == nil && after != nil; {
		err = purging.do(ctx, batchRows, func(size int) error {
			var (
				removed int64
				last    *int64
			)
			err := db.write(ctx, func(tx transaction) error {
				return tx.queryRow(ctx, purgeSQL, queue, *after, upto, size).Scan(&removed, &last)
			})
			if err == nil {
				total, after = total+removed, last
			}
			return err
		})
	}
	return total, err
}

// lastSeq returns the seq of the queue's newest message, or zero.
func (db *DB) lastSeq(ctx context.Context, queue string) (int64, error) {
	return value[int64](ctx, db.read, lastSeqSQL, queue)
}

func (db *DB) endExpiredLeases(ctx context.Context, queue string) error {
	tokens, err := value[[]int64](ctx, db.read, expiredSQL, queue)
	if err != nil {
		return err
	}
	return new(steps).each(ctx, tokens, func(part []int64) error {
		return db.write(ctx, func(tx transaction) error {
			_, err := tx.exec(ctx, reapSQL, queue, part)
			return err
		})
	})
}
