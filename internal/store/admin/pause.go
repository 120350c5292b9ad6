package admin

import (
	"context"
)

const (
	// Taking the queue lock waits out a claim that began before the pause.
	pauseSQL = `INSERT INTO @schema@.paused_queues (queue, paused_at)
		VALUES ($1::text, @schema@._lock_queue($1::text)) ON CONFLICT DO NOTHING`
	resumeSQL = `WITH resumed AS (DELETE FROM @schema@.paused_queues WHERE queue = $1::text RETURNING queue)
		SELECT @schema@._wake(ARRAY[queue::text], 'always') FROM resumed`
)

// Pause stops claims on the queue.
func (db *DB) Pause(ctx context.Context, queue string) error {
	_, err := db.change(ctx, pauseSQL, queue)
	return err
}

// Resume undoes Pause and wakes the queue's subscribers.
func (db *DB) Resume(ctx context.Context, queue string) error {
	if err := db.requireVisible(ctx, queue); err != nil {
		return err
	}
	_, err := db.change(ctx, resumeSQL, queue)
	return err
}
