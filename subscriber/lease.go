package subscriber

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/postern-outbox/postern/internal/store"
)

// lease is a batch of messages under one token.
type lease struct {
	engine     *engine
	token      int64
	deliveries []delivery
	open       int // deliveries whose outcome is not stored

	ctx      context.Context
	cancel   context.CancelCauseFunc
	deadline time.Time
	expiry   *time.Timer
	// lost is set once the lease may have been taken over. Outcomes are still
	// sent, and the database decides whether they count.
	lost bool
}

// delivery is a held message. It keeps apart from msg what the engine relies on,
// as handlers may change msg.
type delivery struct {
	msg     *Message // nil once stored, so that one slow handler does not keep its whole lease's payloads
	lease   *lease
	lane    *lane // nil without a key
	seq     int64
	attempt int
	bytes   int64
	state   deliveryState
	verdict verdict

	suspect bool // it may be what kills the process, so it runs on trial
	alone   bool // its trial is not shared
	onTrial bool
	// mayBeGone means that a missing row does not prove the lease lost: the
	// handler's transaction or an unanswered flush may have removed it.
	mayBeGone bool

	inHandler, deferred bool
	early               *verdict // a deferred outcome that came before the handler returned
}

type deliveryState uint8

const (
	stateQueued deliveryState = iota
	stateRunning
	stateUnstored
	stateStored
)

// suspectAfter is how many leases must expire under a message before it runs on
// trial. One crash makes no suspects, so that recovering from it costs nothing extra.
// _return knows this number too.
const suspectAfter = 2

// contestedDelay is how long a message waits for a cancel that has locked it.
const contestedDelay = 100 * time.Millisecond

// admit takes in a new lease that was asked for at the given time.
func (e *engine) admit(token int64, rows []store.Row, asked time.Time) {
	l := &lease{engine: e, token: token, deliveries: make([]delivery, len(rows)), open: len(rows), deadline: asked.Add(e.cfg.Lease)}
	l.ctx, l.cancel = context.WithCancelCause(e.handlerCtx)
	l.expiry = time.AfterFunc(time.Until(l.deadline), func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.expire(l, time.Now())
	})
	// This lease may extend the runs of earlier ones, which is safe only while those hold.
	now := time.Now()
	for _, earlier := range e.leases {
		e.expire(earlier, now)
	}
	e.leases[token] = l
	e.held += len(rows)
	e.queued += len(rows)

	for i := range rows {
		row, d := &rows[i], &l.deliveries[i]
		*d = delivery{
			lease: l, seq: row.Seq, attempt: row.Attempts + 1, bytes: int64(len(row.Payload)),
			suspect: row.Crashes >= suspectAfter, alone: row.Crashes > suspectAfter,
			msg: &Message{
				ID: row.ID, Queue: e.cfg.Queue, Subject: cmp.Or(row.Subject, e.cfg.Queue), Key: row.Key, Headers: row.Headers,
				Payload: row.Payload, PublishedAt: row.CreatedAt, Attempt: row.Attempts + 1, held: d,
			},
		}
		for name, value := range row.Headers {
			d.bytes += int64(len(name) + len(value))
		}
		e.heldBytes += d.bytes
		d.lane = e.joinLane(row.Key)
		if e.probing {
			e.probe = d
		}
		switch {
		case e.stopping || e.paused && d != e.probe || d.lane != nil && d.lane.broken:
			e.leaveQueue(d, released)
		case row.Contested:
			e.leaveQueue(d, verdict{outcome: Released, delay: contestedDelay})
			e.closeLane(d.lane)
		case d.suspect && d.attempt > e.cfg.MaxAttempts:
			e.leaveQueue(d, verdict{outcome: DeadLettered})
			e.closeLane(d.lane)
		default:
			e.enqueue(d, now)
		}
	}
}

// expire gives up a lease that is past its deadline.
func (e *engine) expire(l *lease, now time.Time) {
	if !now.Before(l.deadline) {
		e.lose(l)
	}
}

// lose cancels a lease's handlers, and releases its unstarted messages with the rest of their keys.
func (e *engine) lose(l *lease) {
	if l.lost || l.open == 0 {
		return
	}
	l.lost = true
	l.cancel(ErrLeaseLost)
	for i := range l.deliveries {
		if d := &l.deliveries[i]; d.lane != nil && d.state != stateStored {
			e.breakLane(d.lane)
		}
	}
	e.releaseQueued(func(d *delivery) bool { return d.lease == l || d.lane != nil && d.lane.broken })
}

// forget drops a message whose outcome is stored.
func (e *engine) forget(d *delivery) {
	d.state, d.msg, d.verdict = stateStored, nil, verdict{}
	e.held--
	e.unstored--
	e.heldBytes -= d.bytes
	if d.onTrial {
		e.onTrial--
	}
	if d.lane != nil {
		e.leaveLane(d.lane)
	}
	l := d.lease
	if l.open--; l.open == 0 {
		l.expiry.Stop()
		l.cancel(context.Canceled)
		delete(e.leases, l.token)
		e.ended = append(e.ended, l.token)
	}
}

// renewLoop renews each lease once a third of it has passed, and keeps trying until its deadline.
func (e *engine) renewLoop(ctx context.Context) {
	for sleep(ctx, e.cfg.Lease/10) {
		var tokens []int64
		due := false
		e.mu.Lock()
		for token, l := range e.leases {
			if !l.lost {
				tokens = append(tokens, token)
				due = due || time.Until(l.deadline) < e.cfg.Lease*2/3
			}
		}
		e.mu.Unlock()
		if !due {
			continue
		}
		if err := e.renew(ctx, tokens, nil); err != nil && ctx.Err() == nil {
			e.cfg.Logger.Warn("could not renew leases", "error", err)
		}
	}
}

func (e *engine) renew(ctx context.Context, tokens, suspects []int64) error {
	ctx, cancel := context.WithTimeout(ctx, max(e.cfg.Lease/4, time.Second))
	defer cancel()
	asked := time.Now()
	live, err := e.queue.Renew(ctx, tokens, e.cfg.Lease, suspects)
	if err != nil {
		return err
	}
	slices.Sort(live)
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, token := range tokens {
		l := e.leases[token]
		if l == nil {
			continue
		}
		if _, found := slices.BinarySearch(live, token); !found {
			e.lose(l)
		} else if deadline := asked.Add(e.cfg.Lease); deadline.After(l.deadline) {
			l.deadline = deadline
			l.expiry.Reset(time.Until(deadline))
		}
	}
	return nil
}

// dropLeases ends a stopped subscriber's leases. Those that it cannot remove expire.
func (e *engine) dropLeases(ctx context.Context) {
	e.mu.Lock()
	ended := e.ended
	for _, l := range e.leases {
		l.expiry.Stop()
	}
	e.mu.Unlock()
	if len(ended) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if err := e.queue.End(ctx, ended); err != nil {
		e.cfg.Logger.Debug("finished leases are left to expire", "error", err)
	}
}
