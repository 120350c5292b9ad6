package breaker

import (
	"time"

	"github.com/postern-outbox/postern/internal/backoff"
)

// Kind is where a probe takes its messages from.
type Kind uint8

// The kinds.
const (
	// New messages have not been taken from their source before.
	New Kind = iota
	// Returned messages are due again, the longest due first.
	Returned
	// Kinds is how many there are.
	Kinds
)

// maxRepeats bounds a probe of messages that have all failed before.
const maxRepeats = 16

// Probe is a try at a destination while the breaker is open.
type Probe struct {
	Kind Kind
	// Size is the most messages that it may hold.
	Size int
	// round tells it from the next probe of its kind, as it may take several calls.
	round int
}

// pace spaces out the probes of one kind.
type pace struct {
	rounds, size int
	// waited adds up the gaps. Time in which there was nothing to try does not
	// count, so a bad message now and then does not make an outage.
	waited time.Duration
	next   time.Time
}

// NextProbe returns the probe to make next, of at most limit messages, and when.
// The caller says when it could next have messages of each kind.
func (b *Breaker) NextProbe(now time.Time, available [Kinds]time.Time, limit int) (Probe, time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	at := func(kind Kind) time.Time {
		return later(later(now, available[kind]), later(b.paces[kind].next, b.holdUntil))
	}
	kind := b.turn
	if other := New + Returned - kind; at(other).Before(at(kind)) {
		kind = other
	}
	p := b.paces[kind]
	return Probe{Kind: kind, Size: max(min(p.size, limit), 1), round: p.rounds}, at(kind)
}

// probeResult says what was among a probe's failures.
type probeResult struct{ failed, untried, held, gaveUp bool }

func (b *Breaker) probed(call Call, result probeResult) {
	p := &b.paces[call.Probe.Kind]
	if call.Probe.round != p.rounds {
		return
	}
	p.rounds++
	b.turn = New + Returned - call.Probe.Kind
	if !result.failed || result.gaveUp {
		// It took messages out of the way, and more such may be due.
		p.size = 2 * call.Probe.Size
		return
	}
	switch {
	case result.held:
		p.size = 1
	case result.untried:
		p.size = 2 * call.Probe.Size // Good messages may lie behind a run of bad ones.
	default:
		p.size = min(1+p.rounds/4, maxRepeats)
	}
	gap := backoff.Proportional(p.waited)
	p.waited += gap
	// The gap runs from the probe's start: one that had to time out has waited already.
	p.next = call.Began.Add(gap)
	if call.Probe.Kind == Returned && b.giveUpAt.After(call.Began) && b.giveUpAt.Before(p.next) {
		p.next = b.giveUpAt
	}
}
