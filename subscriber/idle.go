package subscriber

import (
	"context"
	"time"

	"github.com/postern-outbox/postern/internal/store"
	"github.com/postern-outbox/postern/internal/wake"
)

// While publishers do not notify, the claimer polls: first after briskPoll, which
// also gathers a busy queue's messages into batches, then ever more slowly.
const (
	briskPoll = 10 * time.Millisecond
	// slowestBriskPoll bounds the latency while the wake-up lock is free.
	slowestBriskPoll = 40 * time.Millisecond
	// A publisher's long transaction keeps the wake-up lock out of reach for long, so polls slow down further.
	longWait, longWaitPoll = 3 * time.Second, 200 * time.Millisecond
	// quietAfter is how long the queue must be empty before the wake-up lock is tried.
	quietAfter = 25 * time.Millisecond
	// blockedPoll is how soon rows behind another subscriber's keys are tried again.
	blockedPoll = 25 * time.Millisecond
)

// idle waits until a claim is worth making, or with Drain until nothing is left.
func (c *claimer) idle(ctx context.Context) (drained bool, err error) {
	began, nextDue := time.Now(), c.last.NextDue
	var notified <-chan struct{}
	if c.watch != nil {
		notified = c.watch.C
	}
	for poll := briskPoll; ; poll = min(2*poll, c.cfg.PollInterval) {
		wait, state := c.pace(ctx, poll, time.Since(began))
		if !nextDue.IsZero() {
			wait = min(wait, max(time.Until(nextDue), time.Millisecond))
		}
		timeout := time.After(wait)
		for checked, waiting := false, true; waiting; {
			c.mu.Lock()
			again, empty := c.lookAgain || c.paused, c.backlog.Held() == 0
			c.mu.Unlock()
			if again {
				return false, nil
			}
			if c.cfg.Drain && empty && !checked {
				if left, err := c.hasBacklog(ctx); err != nil || !left {
					return err == nil, err
				}
				checked = true
			}
			select {
			case <-ctx.Done():
				return false, nil
			case <-notified:
				c.woken = true
				return false, nil
			case <-c.wakeClaimer:
			case <-timeout:
				waiting = false
			}
		}

		// Where work is likely, asking first would only add a round trip.
		busy := poll == briskPoll && c.leased > 0 && state != wake.Locked && !c.cfg.Drain
		if busy || c.last.Blocked || !nextDue.IsZero() && time.Now().After(nextDue) {
			return false, nil
		}
		asked := time.Now()
		brief, cancel := context.WithTimeout(c.dbCtx, c.callTimeout())
		stop := context.AfterFunc(ctx, cancel)
		glance, err := c.queue.Poll(brief)
		stop()
		cancel()
		if err != nil {
			return false, err
		}
		if !glance.WakeLocked && c.watch != nil {
			c.watch.FoundUnlocked(asked)
		}
		if glance.Work {
			return false, nil
		}
		if mended, err := c.sweepIfDue(); mended || err != nil {
			return false, err
		}
		nextDue = glance.NextDue
	}
}

// pace tries for the wake-up lock if the time is right, and returns how long to wait before the next poll.
func (c *claimer) pace(ctx context.Context, poll, idleFor time.Duration) (time.Duration, wake.State) {
	state := wake.Deaf
	if c.watch != nil {
		state = c.watch.State()
	}
	if state == wake.Unlocked && time.Since(c.foundAt) > quietAfter {
		state = c.watch.TryLock(ctx)
	}
	wait := c.cfg.PollInterval
	switch {
	case c.last.Blocked:
		wait = blockedPoll
	case state == wake.Locked:
	case c.cfg.Drain && c.leased > 0:
		// What is held will be flushed first, which wakes the claimer.
	case state == wake.Deaf:
		wait = max(poll, time.Since(c.foundAt)/2)
	case idleFor > longWait:
		wait = longWaitPoll
	default:
		wait = min(poll, slowestBriskPoll)
	}
	// Just short of the interval: pgxpool pings a connection that has idled for a whole second.
	return min(wait, c.cfg.PollInterval-c.cfg.PollInterval/50, store.DueHorizon), state
}

func (c *claimer) hasBacklog(ctx context.Context) (bool, error) {
	left, paused, err := c.queue.HasBacklog(ctx, c.callTimeout())
	if left && paused && !c.toldPaused {
		c.toldPaused = true
		c.cfg.Logger.Warn("the queue is paused, so draining waits; run postern resume")
	}
	return left, err
}
