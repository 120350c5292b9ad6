// Package lanes holds a subscriber's messages from their lease until their
// outcome is stored, and decides which may start. It knows no database, clock or lock.
//
// Invariants:
//
//   - The held messages of a key form a lane. They start in the order in which
//     they were added, and those that run are all in one batch.
//   - Anything but success breaks the lane: its queued messages are released, and
//     it turns later ones away until it is empty and has been swept.
//   - Possible poison messages run apart from the others, one batch at a time.
package lanes

import (
	"slices"
	"time"
)

// Isolation says how a message that may be what kills the process is run.
type Isolation uint8

// The steps by which a poison message is singled out.
const (
	None Isolation = iota
	// Grouped messages share a batch only with each other.
	Grouped
	// Alone is a batch of one.
	Alone
)

// groupSize bounds a batch of Grouped messages.
const groupSize = 100

// State is how far a message has come.
type State uint8

// The states, in order. A message may skip Running.
const (
	Queued State = iota
	Running
	// Done means that it has an outcome, which is not stored yet.
	Done
	Removed
)

// Entry is a message's place in a [Backlog]. The caller owns its memory, so that
// a whole lease takes one allocation.
type Entry[M any] struct {
	Message   M
	Isolation Isolation

	lane  *lane[M] // nil without a key
	state State
	// isolated means that it has started apart from the others.
	isolated bool
}

// State returns how far the message has come.
func (e *Entry[M]) State() State { return e.state }

// Key returns the message's key, or the empty string.
func (e *Entry[M]) Key() string {
	if e.lane == nil {
		return ""
	}
	return e.lane.key
}

// Broken reports whether the message's lane turns messages away.
func (e *Entry[M]) Broken() bool { return e.lane != nil && e.lane.broken }

// Backlog is the messages that one subscriber holds.
type Backlog[M any] struct {
	release func(M)

	// ready holds the messages that may start: those without a key, and the first
	// of each lane in which none runs. poison is the same for those that need isolation.
	ready, poison []*Entry[M]
	readySince    time.Time

	held, queued, running int
	// runnable counts ready and what follows it in its lanes.
	runnable int
	// isolated counts the held messages of the isolated batch under way.
	isolated int

	lanes map[string]*lane[M]
	// stalled holds the lanes that claims must not extend, and slow the slow ones among them.
	stalled, slow []*lane[M]
}

// New returns an empty backlog, which calls release for each message that it
// makes Done without having started it.
func New[M any](release func(M)) *Backlog[M] {
	return &Backlog[M]{release: release, lanes: map[string]*lane[M]{}}
}

// Held counts the messages that were added and not removed.
func (b *Backlog[M]) Held() int { return b.held }

// Running counts the messages that have started and have no outcome.
func (b *Backlog[M]) Running() int { return b.running }

// Unfinished counts the messages that have no outcome.
func (b *Backlog[M]) Unfinished() int { return b.queued + b.running }

// Done counts the messages whose outcome is not stored.
func (b *Backlog[M]) Done() int { return b.held - b.Unfinished() }

// Runnable counts the messages that batches could take now, apart from isolated ones.
func (b *Backlog[M]) Runnable() int { return b.runnable }

// Ready returns how many messages could start side by side, and since when some could.
func (b *Backlog[M]) Ready() (n int, since time.Time) { return len(b.ready), b.readySince }

// Supply counts the queued messages that will keep workers busy, and those that
// will not because they wait in slow lanes.
func (b *Backlog[M]) Supply() (available, sidelined int) {
	for _, l := range b.slow {
		sidelined += len(l.waiting)
	}
	available = b.queued - sidelined
	if b.isolated > 0 {
		available -= len(b.poison)
	}
	return available, sidelined
}

// IsolationIsDue reports whether the next batch is an isolated one.
func (b *Backlog[M]) IsolationIsDue() bool { return b.isolated == 0 && len(b.poison) > 0 }

// Add queues a message behind the others of its key, or releases it if their lane is broken.
func (b *Backlog[M]) Add(e *Entry[M], key string, now time.Time) {
	b.hold(e, key)
	switch l := e.lane; {
	case e.Broken():
		b.drop(e)
	case l == nil || l.active == 0:
		b.makeReady(e, now)
	default:
		l.waiting = append(l.waiting, e)
		if l.counted {
			b.runnable++
		}
	}
}

// Skip holds a message that is Done without starting. The earlier messages of
// its key may finish, and later ones are turned away. If its lane is broken
// already, Skip releases it as Add would, and returns false.
func (b *Backlog[M]) Skip(e *Entry[M], key string) bool {
	b.hold(e, key)
	if e.Broken() {
		b.drop(e)
		return false
	}
	b.queued--
	e.state = Done
	if e.lane != nil {
		b.closeLane(e.lane)
	}
	return true
}

func (b *Backlog[M]) hold(e *Entry[M], key string) {
	b.held++
	b.queued++
	e.lane = b.join(key)
}

// drop releases a queued message that is in no list.
func (b *Backlog[M]) drop(e *Entry[M]) {
	b.queued--
	e.state = Done
	b.release(e.Message)
}

func (b *Backlog[M]) makeReady(e *Entry[M], now time.Time) {
	l := e.lane
	if l != nil {
		l.active++
	}
	if e.Isolation != None {
		b.poison = append(b.poison, e)
		return
	}
	if len(b.ready) == 0 {
		b.readySince = now
	}
	b.ready = append(b.ready, e)
	b.runnable++
	if l != nil {
		l.counted = true
		b.runnable += len(l.waiting)
	}
}

// Take starts up to size messages, whole runs of a key at a time. It returns
// them in the memory of batch.
func (b *Backlog[M]) Take(batch []M, size int) []M {
	batch = batch[:0]
	isolate, from := b.IsolationIsDue(), &b.ready
	if isolate {
		from, size = &b.poison, min(size, groupSize)
		if b.poison[0].Isolation == Alone {
			size = 1
		}
	}
	fits := func(queue []*Entry[M]) bool {
		return len(batch) < size && len(queue) > 0 &&
			(queue[0].Isolation != None) == isolate && (queue[0].Isolation != Alone || len(batch) == 0)
	}
	for fits(*from) {
		e := popFront(from)
		b.uncount(e)
		batch = append(batch, b.start(e))
		for l := e.lane; l != nil && fits(l.waiting); {
			l.active++
			batch = append(batch, b.start(popFront(&l.waiting)))
		}
	}
	return batch
}

// popFront clears the slot, which would otherwise keep a whole lease in memory.
func popFront[M any](queue *[]*Entry[M]) *Entry[M] {
	e := (*queue)[0]
	(*queue)[0] = nil
	*queue = (*queue)[1:]
	return e
}

// uncount takes a message that leaves ready out of runnable, with its lane.
func (b *Backlog[M]) uncount(e *Entry[M]) {
	if e.Isolation != None {
		return
	}
	b.runnable--
	if l := e.lane; l != nil {
		b.runnable -= len(l.waiting)
		l.counted = false
	}
}

func (b *Backlog[M]) start(e *Entry[M]) M {
	e.state = Running
	b.queued--
	b.running++
	if e.Isolation != None {
		e.isolated = true
		b.isolated++
	}
	return e.Message
}

// Finish makes a Running message Done, and moves its lane on or breaks it.
func (b *Backlog[M]) Finish(e *Entry[M], succeeded bool) {
	e.state = Done
	b.running--
	l := e.lane
	if l == nil {
		return
	}
	if l.active--; !succeeded {
		b.breakLane(l)
	} else if l.active == 0 && len(l.waiting) > 0 {
		b.makeReady(popFront(&l.waiting), b.readySince)
	}
}

// Remove forgets a Done message, and reports whether that emptied a stalled
// lane, whose key a claim may then take again.
func (b *Backlog[M]) Remove(e *Entry[M]) (keyIsFree bool) {
	e.state = Removed
	b.held--
	if e.isolated {
		b.isolated--
	}
	return e.lane != nil && b.leave(e.lane)
}

// Release releases the queued messages that match, each with the rest of its lane.
func (b *Backlog[M]) Release(match func(M) bool) {
	matches := func(e *Entry[M]) bool { return match(e.Message) }
	drop := func(e *Entry[M]) bool {
		if !matches(e) {
			return false
		}
		b.uncount(e)
		b.drop(e)
		if e.lane != nil {
			e.lane.active--
			b.breakLane(e.lane)
		}
		return true
	}
	b.ready = slices.DeleteFunc(b.ready, drop)
	b.poison = slices.DeleteFunc(b.poison, drop)
	for _, l := range b.lanes {
		if slices.ContainsFunc(l.waiting, matches) {
			b.breakLane(l)
		}
	}
}

// Surplus returns the messages that could start side by side, but for the first keep.
func (b *Backlog[M]) Surplus(keep int) (surplus []M) {
	for _, e := range b.ready[min(keep, len(b.ready)):] {
		surplus = append(surplus, e.Message)
	}
	return surplus
}
