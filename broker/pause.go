package broker

import (
	"context"

	"github.com/postern-outbox/postern/internal/admintx"
)

const (
	// Taking the turn waits out a claim that began before the pause.
	pauseSQL = `INSERT INTO @schema@.paused_queues (queue, paused_at)
		VALUES ($1::text, @schema@._take_turn($1::text)) ON CONFLICT DO NOTHING`
	resumeSQL = `WITH resumed AS (DELETE FROM @schema@.paused_queues WHERE queue = $1::text RETURNING queue)
		SELECT @schema@._wake(ARRAY[queue::text], 'always') FROM resumed`
)

// Pause stops every process from leasing the queue's messages until [Broker.Resume].
// Messages that are already leased are still handled, and publishing goes on.
// Pausing a paused queue does nothing.
func (b *Broker) Pause(ctx context.Context, queue string) error {
	return b.changeQueue(ctx, "pause the queue", pauseSQL, queue)
}

// Resume undoes [Broker.Pause] and wakes the queue's subscribers. Resuming a
// queue that is not paused does nothing.
func (b *Broker) Resume(ctx context.Context, queue string) error {
	return b.changeQueue(ctx, "resume the queue", resumeSQL, queue)
}

func (b *Broker) changeQueue(ctx context.Context, step, sql, queue string) error {
	if err := checkQueue(queue); err != nil {
		return err
	}
	return b.write(ctx, step, func(tx admintx.Tx) error {
		_, err := tx.Exec(ctx, sql, queue)
		return err
	})
}
