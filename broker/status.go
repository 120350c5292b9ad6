package broker

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/internal/admintx"
)

// Status is the state of the queues at one moment.
type Status struct {
	// Queues is sorted by name.
	Queues []QueueStatus
	// Truncated means that there are more than 1,000 queues, and these are the first.
	Truncated bool
}

// QueueStatus counts a queue's messages. Each is in exactly one state.
type QueueStatus struct {
	Queue string
	// Ready messages could be leased now. That includes due timers and retries.
	Ready Count
	// Leased messages are in a subscriber's hands.
	Leased Count
	// Scheduled messages wait for their time, and have not failed.
	Scheduled Count
	// Retrying messages have failed, and wait out their backoff.
	Retrying Count
	// Blocked messages wait for their key, whose head is retrying, snoozed, or a
	// dead letter that holds it.
	Blocked Count
	Dead    Count
	// OldestReadyAge is the time since the oldest ready message was published, or
	// since its timer fired. Where Ready is an estimate, it is a lower bound.
	OldestReadyAge time.Duration
	Paused         bool
}

// Count is a number of messages.
type Count struct {
	N int64
	// Estimate means that N comes from a sample, because there were too many rows to read.
	Estimate bool
}

// String returns the number, after a tilde if it is an estimate.
func (c Count) String() string {
	if c.Estimate {
		return "~" + strconv.FormatInt(c.N, 10)
	}
	return strconv.FormatInt(c.N, 10)
}

const maxStatusQueues = 1000

const (
	// Each step of a recursion hops to the next queue in the primary key.
	queuesSQL = `WITH RECURSIVE living(queue) AS (
			(SELECT queue FROM @schema@.messages ORDER BY queue, seq LIMIT 1)
			UNION ALL SELECT (SELECT m.queue FROM @schema@.messages m WHERE m.queue > l.queue ORDER BY m.queue, m.seq LIMIT 1)
			FROM living l WHERE l.queue IS NOT NULL
		), dead(queue) AS (
			(SELECT queue FROM @schema@.dead_letters ORDER BY queue, seq LIMIT 1)
			UNION ALL SELECT (SELECT m.queue FROM @schema@.dead_letters m WHERE m.queue > d.queue ORDER BY m.queue, m.seq LIMIT 1)
			FROM dead d WHERE d.queue IS NOT NULL
		)
		(SELECT queue FROM living WHERE queue IS NOT NULL LIMIT $1::integer)
		UNION (SELECT queue FROM dead WHERE queue IS NOT NULL LIMIT $1::integer)
		UNION (SELECT queue FROM @schema@.paused_queues ORDER BY queue LIMIT $1::integer)`
	pausedSQL = `SELECT queue FROM @schema@.paused_queues WHERE queue = ANY ($1::text[])`
)

// Status reports on the named queues, or else on every queue that holds a
// message or a dead letter, or is paused.
//
// Its cost does not grow with the backlog. It counts up to 10,000 messages of a
// queue exactly, fewer when there are over five queues, and samples the rest.
func (b *Broker) Status(ctx context.Context, queues ...string) (Status, error) {
	for _, queue := range queues {
		if err := checkQueue(queue); err != nil {
			return Status{}, err
		}
	}
	var status Status
	err := b.read(ctx, "read the status", func(tx admintx.Tx) (err error) {
		if len(queues) == 0 {
			if queues, err = pgx.CollectRows(tx.Query(ctx, queuesSQL, maxStatusQueues+1), pgx.RowTo[string]); err != nil {
				return err
			}
		}
		queues = slices.Compact(slices.Sorted(slices.Values(queues)))
		if status.Truncated = len(queues) > maxStatusQueues; status.Truncated {
			queues = queues[:maxStatusQueues]
		}
		if len(queues) > 0 {
			status.Queues, err = readQueues(ctx, tx, queues)
		}
		return err
	})
	return status, err
}

func readQueues(ctx context.Context, tx admintx.Tx, queues []string) ([]QueueStatus, error) {
	paused, err := pgx.CollectRows(tx.Query(ctx, pausedSQL, queues), pgx.RowTo[string])
	if err != nil {
		return nil, err
	}
	c := newCensus(tx, len(queues))
	living, err := c.countMessages(ctx, queues)
	if err != nil {
		return nil, err
	}
	dead, err := c.count(ctx, deadTable, queues)
	if err != nil {
		return nil, err
	}
	statuses := make([]QueueStatus, len(queues))
	for i, queue := range queues {
		t := living[queue]
		statuses[i] = QueueStatus{
			Queue: queue, Paused: slices.Contains(paused, queue), OldestReadyAge: t.oldestReady,
			Ready: t.count(stateReady), Leased: t.count(stateLeased), Scheduled: t.count(stateScheduled),
			Retrying: t.count(stateRetrying), Blocked: t.count(stateBlocked), Dead: dead[queue].count(stateDead),
		}
	}
	return statuses, nil
}
