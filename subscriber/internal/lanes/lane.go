package lanes

import "slices"

// lane is the held messages of one key.
type lane[M any] struct {
	key string
	// waiting holds the queued messages that follow the ready or running ones.
	waiting []*Entry[M]
	held    int
	// active counts its messages that are ready or running.
	active int
	// counted is whether waiting is part of runnable.
	counted bool
	// A broken lane takes in no more messages. A slow one is not extended, and
	// leaves its room to other keys. Either is stalled.
	broken, slow bool
}

func (b *Backlog[M]) join(key string) *lane[M] {
	if key == "" {
		return nil
	}
	l := b.lanes[key]
	if l == nil {
		l = &lane[M]{key: key}
		b.lanes[key] = l
	}
	l.held++
	return l
}

// leave leaves an empty stalled lane to Sweep, and reports whether it did.
func (b *Backlog[M]) leave(l *lane[M]) bool {
	if l.held--; l.held > 0 {
		return false
	}
	if l.broken || l.slow {
		return true
	}
	delete(b.lanes, l.key)
	return false
}

// Sweep forgets the empty stalled lanes and returns the keys of the others, which
// the next claim must not extend. Call it between claims: while one is under way,
// a broken lane must stay to turn away what that brings.
func (b *Backlog[M]) Sweep() (stalled []string) {
	b.slow = slices.DeleteFunc(b.slow, func(l *lane[M]) bool { return l.held == 0 })
	b.stalled = slices.DeleteFunc(b.stalled, func(l *lane[M]) bool {
		if l.held == 0 {
			delete(b.lanes, l.key)
			return true
		}
		stalled = append(stalled, l.key)
		return false
	})
	return stalled
}

func (b *Backlog[M]) stall(l *lane[M]) {
	if !l.broken && !l.slow {
		b.stalled = append(b.stalled, l)
	}
}

// closeLane lets the messages in a lane finish, but turns away later ones.
func (b *Backlog[M]) closeLane(l *lane[M]) {
	b.stall(l)
	l.broken = true
}

// breakLane closes a lane and releases its waiting messages.
func (b *Backlog[M]) breakLane(l *lane[M]) {
	b.closeLane(l)
	if l.counted {
		b.runnable -= len(l.waiting)
	}
	waiting := l.waiting
	l.waiting = nil
	for _, e := range waiting {
		b.drop(e)
	}
}

// Break breaks the lane of a held message, if it has one.
func (b *Backlog[M]) Break(e *Entry[M]) {
	if e.lane != nil && e.state != Removed {
		b.breakLane(e.lane)
	}
}

// Sideline marks as slow the lanes in which messages wait, so that claims reach
// the keys behind them. With release it breaks them, which frees their memory too.
func (b *Backlog[M]) Sideline(release bool) {
	for _, l := range b.lanes {
		switch {
		case len(l.waiting) == 0:
		case release:
			b.breakLane(l)
		case !l.slow:
			b.stall(l)
			l.slow, b.slow = true, append(b.slow, l)
		}
	}
}
