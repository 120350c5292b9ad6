package broker

import (
	"context"

	"github.com/postern-outbox/postern/internal/admintx"
)

const (
	// Without a subscriber nobody ends the leases of a process that died, and
	// their messages would outlive the purge.
	reapSQL = `SELECT @schema@._reap($1::text,
			ARRAY(SELECT l.token FROM @schema@.leases l WHERE l.queue = $1::text AND l.expires_at <= turn.moment), '{}', turn.moment)
		FROM @schema@._take_turn($1::text) AS turn(moment)`
	lastSeqSQL = `SELECT coalesce((SELECT seq FROM @schema@.messages WHERE queue = $1::text ORDER BY seq DESC LIMIT 1), 0)`
	purgeSQL   = `SELECT removed, last FROM @schema@._purge($1::text, $2::bigint, $3::bigint, $4::integer)`
)

// Purge deletes the queue's waiting messages for good, scheduled and retrying
// ones included, and returns how many. Leased messages, dead letters and what is
// published after the call began stay.
//
// It commits in batches, so after an error the count says how far it got.
func (b *Broker) Purge(ctx context.Context, queue string) (int64, error) {
	if err := checkQueue(queue); err != nil {
		return 0, err
	}
	const step = "purge the queue"
	var total, upto int64
	err := b.write(ctx, step, func(tx admintx.Tx) error {
		if err := tx.QueryRow(ctx, lastSeqSQL, queue).Scan(&upto); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, reapSQL, queue)
		return err
	})
	for after := new(int64); err == nil && after != nil; {
		var removed int64
		err = b.write(ctx, step, func(tx admintx.Tx) error {
			return tx.QueryRow(ctx, purgeSQL, queue, *after, upto, adminBatch).Scan(&removed, &after)
		})
		if err == nil {
			total += removed
		}
	}
	return total, err
}
