package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
	"sync"
	"time"
)

const (
	// deferral is how long a message sits out when its failure is not held against it.
	deferral = time.Second
	// While nothing succeeds, writes of untried messages and writes of messages
	// that have failed before are each spaced out, up to these gaps.
	firstGap    = 25 * time.Millisecond
	maxFreshGap = 500 * time.Millisecond
	maxAgainGap = 2 * time.Second
	// maxAgain is how many messages that have failed before go into such a write.
	maxAgain = 16
	// holdPerMessage bounds how fast deferred messages circle through the source.
	holdPerMessage = 4 * time.Millisecond
	// maxFailures bounds each of the two generations of remembered failures.
	maxFailures = 50_000
)

// deferredError is the outcome of a message that is to be tried again after
// [deferral], with no attempt spent.
type deferredError struct{ err error }

func (e *deferredError) Error() string { return e.err.Error() }

var errNotItsTurn = &deferredError{errors.New("the destination is failing every message")}

// blame decides whether a failure is the message's fault. It is if the
// destination has taken other messages since that message last failed, or, the
// first time, since its write began.
//
// While nothing succeeds, a broken destination looks the same as a run of bad
// messages, and both must be served. So every untried message still gets its
// try, a batch at a time, and those that have failed take turns, a few at a time.
type blame struct {
	mu sync.Mutex
	// taken counts the writes that stored something, and failures those that failed.
	taken, failures uint64
	// When recent is full it replaces older. A forgotten failure only makes the
	// next one count as a first.
	recent, older map[uint64]failure
	// recovered is nil unless the destination is failing. The next success closes it.
	recovered    chan struct{}
	fresh, again pace
	retryBy      time.Time
}

// failure holds the counters at a message's last failure.
type failure struct{ taken, turn uint64 }

// pace spaces out one kind of write. Its gap is zero until that kind has failed.
type pace struct {
	gap  time.Duration
	next time.Time
}

func (p *pace) slow(limit time.Duration) {
	p.gap = min(max(2*p.gap, firstGap), limit)
	p.next = time.Now().Add(p.gap)
}

var idSeed = maphash.MakeSeed()

func fingerprint(m *Message) uint64 { return maphash.String(idSeed, m.ID) }

func (b *blame) lastFailure(m *Message) (failure, bool) {
	id := fingerprint(m)
	if f, ok := b.recent[id]; ok {
		return f, true
	}
	f, ok := b.older[id]
	return f, ok
}

// admit waits until the batch may be written, and gives an outcome to the
// messages that must sit this write out.
func (b *blame) admit(ctx context.Context, stopping <-chan struct{}, batch []Message, outcomes []error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.recovered == nil {
		return
	}
	again, anyFresh := b.failedBefore(batch)
	pace, patience := &b.fresh, time.Time{}
	if !anyFresh {
		// Such a batch soon gives its place up, lest it keep untried messages out.
		pace, patience = &b.again, time.Now().Add(time.Duration(len(batch))*holdPerMessage)
	}
	for waiting := true; time.Now().Before(pace.next); {
		until := pace.next
		if !anyFresh && patience.Before(until) {
			until = patience
		}
		if !waiting || !time.Now().Before(until) && time.Now().Before(pace.next) {
			for i := range outcomes {
				outcomes[i] = errNotItsTurn
			}
			return
		}
		recovered := b.recovered
		b.mu.Unlock()
		select {
		case <-time.After(time.Until(until)):
		case <-recovered:
		case <-stopping:
			waiting = false
		case <-ctx.Done():
			waiting = false
		}
		b.mu.Lock()
		if b.recovered != recovered {
			return
		}
	}
	pace.next = time.Now().Add(pace.gap)
	for _, i := range again[min(len(again), maxAgain):] {
		outcomes[i] = errNotItsTurn
	}
}

// failedBefore returns the messages that lead their key and have failed before,
// longest ago first, and whether another leads its key untried.
func (b *blame) failedBefore(batch []Message) (again []int, anyFresh bool) {
	led := map[string]bool{}
	turns := make([]uint64, len(batch))
	for i := range batch {
		m := &batch[i]
		if led[m.Key] {
			continue
		}
		led[m.Key] = m.Key != ""
		if f, ok := b.lastFailure(m); ok {
			again, turns[i] = append(again, i), f.turn
		} else {
			anyFresh = true
		}
	}
	slices.SortStableFunc(again, func(i, j int) int { return cmp.Compare(turns[i], turns[j]) })
	return again, anyFresh
}

// begin returns the mark to pass to judge when the write has ended.
func (b *blame) begin() uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.taken
}

// judge defers the failures that are not the message's fault. It returns how
// many messages were stored, and why the route must wait, if it must.
func (b *blame) judge(began uint64, batch []Message, outcomes []error) (nStored int, trouble error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for i, err := range outcomes {
		if err != nil {
			continue
		}
		nStored++
		if len(b.recent)+len(b.older) > 0 {
			id := fingerprint(&batch[i])
			delete(b.recent, id)
			delete(b.older, id)
		}
	}
	if nStored > 0 {
		b.taken++
		if b.recovered != nil {
			close(b.recovered)
			b.recovered, b.fresh, b.again = nil, pace{}, pace{}
		}
	}
	if nStored == len(batch) {
		return nStored, nil
	}

	b.failures++
	var freshFailed, failedAgain bool
	for i, err := range outcomes {
		switch kindOf(err) {
		case unavailable:
			trouble = err
			b.retryBy = time.Now().Add(retryAfter(err) + 2*checkInterval)
		case failed:
			last, before := b.lastFailure(&batch[i])
			if !before {
				last.taken = began
			}
			b.remember(&batch[i])
			if b.taken == last.taken {
				outcomes[i] = &deferredError{err}
				freshFailed, failedAgain = freshFailed || !before, failedAgain || before
				if trouble == nil {
					trouble = fmt.Errorf("the destination has taken no message since this failure: %w", err)
				}
			}
		}
	}
	if freshFailed {
		b.fresh.slow(maxFreshGap)
	}
	if freshFailed || failedAgain {
		b.again.slow(maxAgainGap)
		b.retryBy = time.Now().Add(2 * checkInterval)
		if b.recovered == nil {
			b.recovered = make(chan struct{})
		}
	}
	return nStored, trouble
}

func (b *blame) remember(m *Message) {
	if b.recent == nil || len(b.recent) >= maxFailures {
		b.recent, b.older = map[uint64]failure{}, b.recent
	}
	b.recent[fingerprint(m)] = failure{taken: b.taken, turn: b.failures}
}

// expectsRetry reports whether a message that could not be stored is about to
// be tried again, which tells more about the sink than a check would.
func (b *blame) expectsRetry() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return time.Now().Before(b.retryBy)
}
