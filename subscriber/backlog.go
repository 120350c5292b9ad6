package subscriber

import (
	"slices"
	"time"
)

// backlog holds the queued messages, and decides which may start.
type backlog struct {
	// ready holds the messages that may start: those without a key, and the
	// first of each lane that has no handler call. suspects is the same for
	// messages that must run on trial.
	ready, suspects []*delivery
	// onTrial counts the held messages of the one trial under way.
	onTrial int
	// runnable counts ready and what follows it in its lanes.
	runnable   int
	readySince time.Time

	lanes map[string]*lane
	// stalled holds the lanes that claims must not extend, and slowLanes the slow ones among them.
	stalled, slowLanes []*lane
}

// lane is the held messages of one key.
type lane struct {
	key string
	// waiting holds the queued messages that follow the ready or running ones.
	waiting []*delivery
	held    int
	// active counts its messages that are ready or running.
	active int
	// counted is whether waiting is part of runnable.
	counted bool
	// A broken lane takes in no more messages. A slow one is not extended, and
	// leaves its room to other keys.
	broken, slow bool
}

func (e *engine) joinLane(key string) *lane {
	if key == "" {
		return nil
	}
	l := e.lanes[key]
	if l == nil {
		l = &lane{key: key}
		e.lanes[key] = l
	}
	l.held++
	return l
}

// leaveLane leaves an empty stalled lane to sweepLanes.
func (e *engine) leaveLane(l *lane) {
	if l.held--; l.held > 0 {
		return
	}
	if l.broken || l.slow {
		e.lookAgain = true
	} else {
		delete(e.lanes, l.key)
	}
}

// sweepLanes forgets the empty stalled lanes and returns the keys of the others.
// It runs between claims: while one is under way, a broken lane must stay to turn away what that brings.
func (e *engine) sweepLanes() (keys []string) {
	e.slowLanes = slices.DeleteFunc(e.slowLanes, func(l *lane) bool { return l.held == 0 })
	e.stalled = slices.DeleteFunc(e.stalled, func(l *lane) bool {
		if l.held == 0 {
			delete(e.lanes, l.key)
			return true
		}
		keys = append(keys, l.key)
		return false
	})
	return keys
}

func (e *engine) stall(l *lane) {
	if !l.broken && !l.slow {
		e.stalled = append(e.stalled, l)
	}
}

// closeLane lets the messages in a lane finish, but turns away later ones.
func (e *engine) closeLane(l *lane) {
	if l != nil {
		e.stall(l)
		l.broken = true
	}
}

// breakLane closes a lane and releases its waiting messages.
func (e *engine) breakLane(l *lane) {
	e.closeLane(l)
	if l.counted {
		e.runnable -= len(l.waiting)
	}
	for _, d := range l.waiting {
		e.leaveQueue(d, released)
	}
	l.waiting = nil
}

func (e *engine) enqueue(d *delivery, now time.Time) {
	l := d.lane
	if l == nil || l.active == 0 {
		e.makeReady(d, now)
		return
	}
	l.waiting = append(l.waiting, d)
	if l.counted {
		e.runnable++
	}
}

func (e *engine) makeReady(d *delivery, now time.Time) {
	l := d.lane
	if l != nil {
		l.active++
	}
	if d.suspect {
		e.suspects = append(e.suspects, d)
		return
	}
	if len(e.ready) == 0 {
		e.readySince = now
	}
	e.ready = append(e.ready, d)
	e.runnable++
	if l != nil {
		l.counted = true
		e.runnable += len(l.waiting)
	}
}

// trialSize bounds the suspects that share a trial.
const trialSize = 100

func (e *engine) trialIsDue() bool { return e.onTrial == 0 && len(e.suspects) > 0 }

// take starts up to BatchSize messages, whole runs of a key at a time, and appends them to batch.
func (e *engine) take(batch []*delivery) []*delivery {
	trial := e.trialIsDue()
	from, size := &e.ready, e.cfg.BatchSize
	if trial {
		from, size = &e.suspects, min(size, trialSize)
		if e.suspects[0].alone {
			size = 1
		}
	}
	fits := func(queue []*delivery) bool {
		return len(batch) < size && len(queue) > 0 && queue[0].suspect == trial && (!queue[0].alone || len(batch) == 0)
	}
	for fits(*from) {
		d := popFront(from)
		e.uncount(d)
		batch = append(batch, e.start(d))
		for l := d.lane; l != nil && fits(l.waiting); {
			l.active++
			batch = append(batch, e.start(popFront(&l.waiting)))
		}
	}
	return batch
}

// popFront clears the slot, which would otherwise keep a whole lease in memory.
func popFront(queue *[]*delivery) *delivery {
	d := (*queue)[0]
	(*queue)[0] = nil
	*queue = (*queue)[1:]
	return d
}

// uncount takes a message that leaves ready out of runnable, with its lane.
func (e *engine) uncount(d *delivery) {
	if d.suspect {
		return
	}
	e.runnable--
	if l := d.lane; l != nil {
		e.runnable -= len(l.waiting)
		l.counted = false
	}
}

func (e *engine) start(d *delivery) *delivery {
	d.state, d.inHandler = stateRunning, true
	e.queued--
	e.running++
	e.started++
	if d.suspect {
		d.onTrial = true
		e.onTrial++
	}
	return d
}

// conclude gives a running message its outcome, and moves its lane on.
func (e *engine) conclude(d *delivery, v verdict) {
	if d.state != stateRunning {
		return
	}
	e.running--
	e.record(d, v)
	if l := d.lane; l != nil {
		l.active--
		if v.outcome != Succeeded {
			e.breakLane(l)
		} else if l.active == 0 && len(l.waiting) > 0 {
			e.makeReady(popFront(&l.waiting), e.readySince)
		}
	}
	e.considerPause(d, v)
}

// leaveQueue gives an outcome to a message that never started, and is in no list.
func (e *engine) leaveQueue(d *delivery, v verdict) {
	e.queued--
	e.record(d, v)
}

// releaseQueued releases the unstarted messages that match, each with the rest of its lane.
func (e *engine) releaseQueued(match func(*delivery) bool) {
	drop := func(d *delivery) bool {
		if !match(d) {
			return false
		}
		e.uncount(d)
		e.leaveQueue(d, released)
		if d.lane != nil {
			d.lane.active--
			e.breakLane(d.lane)
		}
		return true
	}
	e.ready = slices.DeleteFunc(e.ready, drop)
	e.suspects = slices.DeleteFunc(e.suspects, drop)
	for _, l := range e.lanes {
		if slices.ContainsFunc(l.waiting, match) {
			e.breakLane(l)
		}
	}
}
