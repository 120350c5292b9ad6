package broker

import (
	"context"
	"strconv"
	"time"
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
	// Retrying messages have failed, with or without spending an attempt, and wait
	// out their backoff.
	Retrying Count
	// Blocked messages wait for their key, whose head is retrying, snoozed, or a
	// dead letter that holds it.
	Blocked Count
	Dead    Count
	// OldestReadyAge is the time since the oldest ready message was published, or
	// since its timer fired. Where Ready is an estimate, it is a lower bound.
	OldestReadyAge time.Duration
	Paused         bool
	// OldestAge is like OldestReadyAge, for ready, leased, retrying and blocked
	// messages alike. One that has been tried counts from when it was published.
	OldestAge time.Duration
	// FailingFor is the time since the earliest failure of a message that is still
	// undelivered, and zero if there is none. Dead letters do not count. Where a
	// count is an estimate, this and OldestAge are lower bounds.
	FailingFor time.Duration
	// LastError is the text of the latest failure of such a message. It may quote a
	// destination's answer, so escape it for wherever it is shown.
	LastError      string
	SinceLastError time.Duration
	// LastFailedID is the id of the message that had that failure.
	LastFailedID string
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
	found, truncated, err := b.admin.Status(ctx, queues)
	if err != nil {
		return Status{}, b.explain(ctx, "read the status", err)
	}
	status := Status{Truncated: truncated}
	for _, q := range found {
		status.Queues = append(status.Queues, QueueStatus{
			Queue: q.Queue, Paused: q.Paused, OldestReadyAge: q.OldestReadyAge, OldestAge: q.OldestAge,
			FailingFor: q.FailingFor, LastError: q.LastError, LastFailedID: q.LastFailedID, SinceLastError: q.SinceLastError,
			Ready: Count(q.Ready), Leased: Count(q.Leased), Scheduled: Count(q.Scheduled),
			Retrying: Count(q.Retrying), Blocked: Count(q.Blocked), Dead: Count(q.Dead),
		})
	}
	return status, nil
}
