package relay

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/postern-outbox/postern/relay/internal/committime"
)

const (
	checkInterval = 3 * time.Second
	checkTimeout  = 10 * time.Second
	maxRetryAfter = time.Hour
)

// route is a running [Route]: the part between a source and its sink.
type route struct {
	Route
	relay  *Relay
	log    *slog.Logger
	feed   func(context.Context) error
	health health
	blame  blame

	// stopping is closed when the relay has been told to stop.
	stopping <-chan struct{}
	// writes goes up when a write begins and when it ends.
	writes  atomic.Int64
	writing atomic.Int32
	// emptyUntil is the value of [Relay.written] from which the source is no
	// longer known to be empty.
	emptyUntil atomic.Int64
}

func newRoute(relay *Relay, spec Route) *route {
	log := relay.config.Logger.With("route", spec.Name)
	return &route{
		Route: spec, relay: relay, log: log,
		health: health{log: log, status: RouteStatus{Name: spec.Name, State: Starting, Since: time.Now()}},
	}
}

func (r *route) run(ctx context.Context) error {
	r.stopping = ctx.Done()
	r.log.Info("route started")
	defer r.health.stop()
	defer r.emptyUntil.Store(math.MaxInt64)

	watchCtx, stopWatching := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() { r.watchSink(watchCtx) })
	defer watcher.Wait()
	defer stopWatching()
	return r.feed(ctx)
}

// watchSink keeps the state of an idle route true: it shows a bad sink before
// the first message does, and clears a trouble that no write is left to clear.
func (r *route) watchSink(ctx context.Context) {
	tick := time.NewTicker(checkInterval)
	defer tick.Stop()
	for seen := int64(0); ; {
		idle := func() bool { return r.writes.Load() == seen && r.writing.Load() == 0 && ctx.Err() == nil }
		if idle() && !r.health.sinkIsWell() && !r.blame.expectsRetry() {
			checkCtx, cancel := context.WithTimeout(ctx, checkTimeout)
			err := r.Sink.Check(checkCtx)
			cancel()
			if idle() {
				r.health.report(sinkPart, err)
			}
		}
		seen = r.writes.Load()
		select {
		case <-tick.C:
			r.health.remind()
		case <-ctx.Done():
			return
		}
	}
}

func (r *route) observe(phase Phase, messages int, took time.Duration) {
	if observe := r.relay.config.Observe; observe != nil && messages > 0 {
		observe(Timing{Route: r.Name, Phase: phase, Messages: messages, Duration: took})
	}
}

// deliver writes a batch. To the outcomes of [Sink.Write] it adds
// [*deferredError], so that a plain error always spends an attempt.
func (r *route) deliver(ctx context.Context, batch []Message) []error {
	outcomes := make([]error, len(batch))
	r.blame.admit(ctx, r.stopping, batch, outcomes)
	batch = r.recrypt(ctx, batch, outcomes)

	r.writing.Add(1)
	defer r.writing.Add(-1)
	defer r.writes.Add(1)
	began := r.blame.begin()
	r.writeRest(ctx, batch, outcomes)
	if ctx.Err() != nil {
		// The write was cut short from our side, which is no message's fault.
		for i, err := range outcomes {
			if kindOf(err) == failed {
				outcomes[i] = Unavailable(err)
			}
		}
	}
	if n, trouble := r.blame.judge(began, batch, outcomes); ctx.Err() == nil && (n > 0 || trouble != nil) {
		r.health.report(sinkPart, trouble)
	}
	return outcomes
}

// writeRest writes the messages that have no outcome yet, and are not behind a
// message of their key that has one.
func (r *route) writeRest(ctx context.Context, batch []Message, outcomes []error) {
	if !slices.ContainsFunc(outcomes, func(err error) bool { return err != nil }) {
		copy(outcomes, r.write(ctx, batch))
		return
	}
	var rest []Message
	var places []int
	stuck := map[string]bool{}
	for i, m := range batch {
		switch {
		case stuck[m.Key]:
			outcomes[i] = ErrSkipped
		case outcomes[i] == nil:
			rest, places = append(rest, m), append(places, i)
		case m.Key != "":
			stuck[m.Key] = true
		}
	}
	if len(rest) > 0 {
		for i, err := range r.write(ctx, rest) {
			outcomes[places[i]] = err
		}
	}
}

// write calls the sink, and returns an outcome per message even if it is faulty.
func (r *route) write(ctx context.Context, batch []Message) (outcomes []error) {
	start := time.Now()
	defer func() {
		if p := recover(); p != nil {
			r.log.Error("sink panicked", "panic", p, "stack", string(debug.Stack()))
			outcomes = slices.Repeat([]error{fmt.Errorf("the sink panicked: %v", p)}, len(batch))
		} else if len(outcomes) != len(batch) {
			err := fmt.Errorf("the sink returned %d outcomes for %d messages", len(outcomes), len(batch))
			outcomes = slices.Repeat([]error{Unavailable(err)}, len(batch))
		}
		r.relay.written.Add(1)
		r.observe(PhaseWrite, len(batch), time.Since(start))
	}()
	if r.relay.config.Observe != nil {
		ctx = committime.Notify(ctx, func(messages int, took time.Duration) { r.observe(PhaseCommit, messages, took) })
	}
	return r.Sink.Write(ctx, batch)
}

// kind sorts the outcomes of [route.deliver].
type kind int

const (
	stored kind = iota
	skipped
	rejected
	unavailable
	deferred
	failed
)

func kindOf(outcome error) kind {
	if outcome == nil {
		return stored
	}
	if _, ok := errors.AsType[*deferredError](outcome); ok {
		return deferred
	}
	if _, ok := errors.AsType[*UnavailableError](outcome); ok {
		return unavailable
	}
	if _, ok := errors.AsType[*RejectedError](outcome); ok {
		return rejected
	}
	if errors.Is(outcome, ErrSkipped) {
		return skipped
	}
	return failed
}

// retryAfter returns how long an unavailable destination asked to be left alone.
func retryAfter(outcome error) time.Duration {
	if err, ok := errors.AsType[*UnavailableError](outcome); ok {
		return min(max(err.RetryAfter, 0), maxRetryAfter)
	}
	return 0
}
