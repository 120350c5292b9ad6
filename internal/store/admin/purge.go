package admin

import (
	"context"
)

// reapSQL and purgeSQL take the queue lock. They walk leases_expiry and the primary key of messages.
const (
	// Without a subscriber nobody ends the leases of a process that died, and
	// their messages would outlive the purge.
	reapSQL = `SELECT @schema@._reap($1::text,
			ARRAY(SELECT l.token FROM @schema@.leases l WHERE l.queue = $1::text AND l.expires_at <= locked.moment), '{}', locked.moment)
		FROM @schema@._take_turn($1::text) AS locked(moment)`
	lastSeqSQL = `SELECT coalesce((SELECT seq FROM @schema@.messages WHERE queue = $1::text ORDER BY seq DESC LIMIT 1), 0)`
	purgeSQL   = `SELECT removed, last FROM @schema@._purge($1::text, $2::bigint, $3::bigint, $4::integer)`
)

// Purge deletes the messages that wait in the queue as it begins. The count holds after an error too.
func (db *DB) Purge(ctx context.Context, queue string) (int64, error) {
	var total, upto int64
	err := db.write(ctx, func(tx transaction) error {
		if err := tx.queryRow(ctx, lastSeqSQL, queue).Scan(&upto); err != nil {
			return err
		}
		_, err := tx.exec(ctx, reapSQL, queue)
		return err
	})
	for after := new(int64); err == nil && after != nil; {
		var removed int64
		err = db.write(ctx, func(tx transaction) error {
			return tx.queryRow(ctx, purgeSQL, queue, *after, upto, batchRows).Scan(&removed, &after)
		})
		if err == nil {
			total += removed
		}
	}
	return total, err
}
