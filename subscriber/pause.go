package subscriber

import (
	"cmp"
	"errors"
	"sync"
	"time"

	"github.com/postern-outbox/postern/internal/backoff"
)

// pauseState is the effect of a handler's [Pause].
type pauseState struct {
	paused bool
	// probing is set while the claim for a probe is under way.
	probing bool
	// probe is the last message leased during the pause. Its outcome decides whether the pause ends.
	probe      *delivery
	probeAt    time.Time
	probeDelay backoff.Reconnect
	pauseCause error
}

// considerPause starts or prolongs a pause, or ends it after a probe that did not ask for one.
func (e *engine) considerPause(d *delivery, v verdict) {
	switch {
	case v.pause:
		delay := v.delay
		if !e.paused || d == e.probe {
			// The gap runs from the probe's start: one that had to time out has waited already.
			var waited time.Duration
			if e.paused {
				waited = time.Since(e.probeAt)
			}
			delay = max(delay, e.probeDelay.Next()-waited)
		}
		if at := time.Now().Add(delay); at.After(e.probeAt) {
			e.probeAt = at
		}
		e.pauseCause = v.err
		if !e.paused {
			e.paused = true
			e.releaseQueued()
		}
	case d == e.probe && (v.err != nil || v.outcome == Succeeded):
		e.pauseState = pauseState{}
	default:
		return
	}
	e.lookAgain = true
	e.wakeClaimer.send()
}

// stalls tracks why delivery stands still, and reports each change once.
type stalls struct {
	mu       sync.Mutex
	causes   [stallKinds]error
	reported string
	loggedAt time.Time
}

type stallKind int

const (
	stallClaim stallKind = iota
	stallFlush
	stallPause
	stallKinds
)

// stallLogEvery keeps an outage whose error text varies from flooding the log.
const stallLogEvery = 10 * time.Second

// report sets or, with nil, clears one cause. The engine's mutex must not be held.
func (e *engine) report(kind stallKind, err error) {
	s := &e.stalls
	s.mu.Lock()
	defer s.mu.Unlock()
	s.causes[kind] = err
	cause, text := cmp.Or(s.causes[:]...), ""
	if cause != nil {
		text = storable(cause.Error())
	}
	if text == s.reported {
		return
	}
	switch {
	case e.cfg.QuietStalls:
	case cause == nil:
		e.cfg.Logger.Info("delivery goes on")
	case s.reported == "" || time.Since(s.loggedAt) > stallLogEvery:
		s.loggedAt = time.Now()
		e.cfg.Logger.Warn("delivery is waiting", "error", text)
	}
	s.reported = text
	if hook := e.cfg.Hooks.Stalled; hook != nil {
		if d, ok := errors.AsType[*directive](cause); ok && d.cause != nil {
			cause = d.cause
		}
		hook(e.cfg.Queue, cause)
	}
}
