package relay

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/postern-outbox/postern/internal/natsconn"
)

const (
	// linger is how long a partial batch waits for the rest of its fetch.
	linger = 5 * time.Millisecond
	// A source or sink that is down is probed at gaps that double within these bounds.
	minProbeGap = 100 * time.Millisecond
	maxProbeGap = 2 * time.Second
)

// streamReader feeds a route from a [StreamSource]. One goroutine owns all its
// state; writes run beside it and report back.
//
// A message that is not stored stays in memory, with signals of progress to the
// server, and is retried from there. Handing it back would let the later
// messages of its key overtake it.
type streamReader struct {
	source StreamSource
	route  *route
	link   *natsconn.Link
	window window

	// session is nil while the consumer is not bound.
	session *session
	// consumerMade tells a consumer from a later one of the same name.
	consumerMade time.Time
	rebind       probe
	// owed holds the acknowledgements that wait for a session.
	owed []string

	results chan writeResult
	writing int
	// paused is in use while the sink is unavailable.
	paused probe
}

// probe times the attempts at something that is down.
type probe struct {
	gap  time.Duration
	next time.Time
}

func (p *probe) fail(atLeast time.Duration) {
	now := time.Now()
	if !now.Before(p.next) { // Writes that fail together count once.
		p.gap = min(max(2*p.gap, minProbeGap), maxProbeGap)
	}
	if next := now.Add(max(p.gap, atLeast)); next.After(p.next) {
		p.next = next
	}
}

type writeResult struct {
	batch    []*delivery
	outcomes []error
}

func newStreamReader(s StreamSource, r *route, link *natsconn.Link) *streamReader {
	return &streamReader{
		source: s, route: r, link: link,
		results: make(chan writeResult, s.Concurrency),
		window: window{
			// Sinks copy what they write, so writes get only half of the bytes.
			batchBytes: max(1, s.MaxBytes/int64(2*s.Concurrency)), maxBytes: s.MaxBytes,
			held: map[uint64]*delivery{}, busyKeys: map[string]bool{},
		},
	}
}

// alarm keeps the earliest of the times at which the loop has something to do.
type alarm struct{ at time.Time }

func (a *alarm) by(t time.Time) {
	if !t.IsZero() && t.Before(a.at) {
		a.at = t
	}
}

func (sr *streamReader) run(ctx context.Context) {
	// The Done channel of a context that cannot end is nil, which here means "stopping".
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	writeCtx, abortWrites := context.WithCancel(context.WithoutCancel(ctx))
	defer abortWrites()
	defer sr.handBack()
	timer := time.NewTimer(0)
	defer timer.Stop()
	stop := ctx.Done() // Nil once the relay is stopping.
	for {
		wake := alarm{at: time.Now().Add(time.Minute)}
		if stop != nil && sr.session == nil {
			sr.bind(ctx, &wake)
		}
		if sr.session != nil {
			if stop != nil && sr.drained(ctx) {
				return
			}
			if err := sr.tend(stop != nil, &wake); err != nil {
				sr.unbind(err)
				continue
			}
		}
		if writeCtx.Err() == nil {
			sr.dispatch(writeCtx, &wake)
		}
		if stop == nil && sr.writing == 0 {
			return
		}

		timer.Reset(time.Until(wake.at))
		select {
		case msg := <-sr.session.incoming():
			if err := sr.receive(msg); err != nil {
				sr.unbind(err)
			}
		case result := <-sr.results:
			sr.settle(result)
		case <-timer.C:
		case <-sr.session.lost():
			sr.unbind(sr.session.conn.LostError())
		case <-stop:
			stop = nil
			defer time.AfterFunc(sr.route.relay.config.ShutdownTimeout*4/5, abortWrites).Stop()
			sr.stopFetching()
		case <-writeCtx.Done():
			// A sink that ignores its context is left behind.
			sr.awaitAbortedWrites()
			return
		}
	}
}

func (sr *streamReader) awaitAbortedWrites() {
	for grace := time.After(sr.route.relay.config.ShutdownTimeout / 10); sr.writing > 0; {
		select {
		case result := <-sr.results:
			sr.settle(result)
		case <-grace:
			return
		}
	}
}

// dispatch starts as many writes as it may. While the sink is unavailable that
// is one at a time, as a probe.
func (sr *streamReader) dispatch(ctx context.Context, wake *alarm) {
	now := time.Now()
	if now.Before(sr.paused.next) {
		wake.by(sr.paused.next)
		return
	}
	for sr.writing < sr.source.Concurrency && (sr.paused.gap == 0 || sr.writing == 0) {
		if until := sr.session.fillingUntil(); now.Before(until) && len(sr.window.waiting) < sr.window.batchSize {
			wake.by(until)
			return
		}
		batch, nextDue := sr.window.take(now)
		if batch == nil {
			wake.by(nextDue)
			return
		}
		sr.writing++
		go func() { sr.results <- writeResult{batch, sr.write(ctx, batch)} }()
	}
}

// write delivers a batch and stores its dead letters, so that a rejection among
// the outcomes stands for a stored dead letter. It runs beside the reader, and
// touches only the fields of a delivery that the reader leaves alone meanwhile.
func (sr *streamReader) write(ctx context.Context, batch []*delivery) []error {
	messages := make([]Message, len(batch))
	for i, d := range batch {
		messages[i] = d.Message
	}
	outcomes := sr.route.deliver(ctx, messages)

	var start time.Time
	var buried int
	var trouble error
	var stuck map[string]bool
	for i, err := range outcomes {
		d := batch[i]
		kind := kindOf(err)
		if kind == stored && d.unburied {
			sr.route.health.report(deadLetterPart, nil)
		}
		if stuck[d.Key] {
			outcomes[i] = ErrSkipped // It follows the earlier message, whatever the sink said.
			continue
		}
		if kind == skipped {
			// Nothing is ahead of it, so the sink is faulty, and must not make the loop spin.
			outcomes[i] = &deferredError{err}
		}
		if kind != stored && d.Key != "" {
			if stuck == nil {
				stuck = map[string]bool{}
			}
			stuck[d.Key] = true
		}
		if kind == failed && d.attempts+1 < sr.source.MaxAttempts {
			if delay, retry := sr.source.Retry(d.attempts+1, err); retry {
				d.due = time.Now().Add(delay)
				continue
			}
		} else if kind != failed && kind != rejected {
			continue
		}
		if start.IsZero() {
			start = time.Now()
		}
		if trouble == nil {
			trouble = sr.source.storeDeadLetter(ctx, sr.link, &d.Message, d.attempts+1, err)
		}
		if trouble != nil {
			outcomes[i], d.unburied = &deferredError{trouble}, true
			continue
		}
		sr.route.log.Warn("message dead-lettered", "id", d.ID, "error", errorText(err))
		outcomes[i] = Reject(errors.New(err.Error()))
		buried++
	}
	if !start.IsZero() {
		sr.route.observe(PhaseDeadLetter, buried, time.Since(start))
		if trouble != nil {
			trouble = fmt.Errorf("store a dead letter: %w", trouble)
		}
		sr.route.health.report(deadLetterPart, trouble)
	}
	return outcomes
}

func (sr *streamReader) settle(result writeResult) {
	sr.writing--
	now := time.Now()
	var delivered, retried, buried int
	var down bool
	for i, d := range result.batch {
		err := result.outcomes[i]
		switch kind := kindOf(err); kind {
		case stored, rejected:
			if d.reply != "" {
				sr.owed = append(sr.owed, d.reply)
			}
			sr.window.remove(d)
			if kind == stored {
				delivered++
			} else {
				buried++
			}
			continue
		case failed:
			retried++
			d.attempts++
		case deferred:
			d.due = now.Add(deferral)
			sr.window.stretch = true
		case unavailable:
			down = true
			sr.paused.fail(retryAfter(err))
		case skipped:
		}
		sr.window.putBack(d)
	}
	if !down && !now.Before(sr.paused.next) {
		sr.paused = probe{}
	}
	sr.route.health.count(delivered, retried, buried)
}
