package wake

import "time"

const (
	// A gate that lets through this many notifications within hotWindow is let go.
	hotCount  = 8
	hotWindow = 100 * time.Millisecond
	// The gate then stays open for a time that doubles while it keeps running hot.
	minLinger = 100 * time.Millisecond
	maxLinger = 2 * time.Second
)

// gate is a session's knowledge of one queue.
type gate struct {
	watches []*Watch

	held      bool      // by this session
	guardedAt time.Time // when some session was last found to hold it; zero if none does
	wanted    []chan struct{}

	windowStart time.Time
	heard       int // notifications since windowStart
	hot         bool

	linger      time.Duration
	lingerUntil time.Time
}

func (g *gate) ring() {
	for _, w := range g.watches {
		w.ring()
	}
}

func (g *gate) notified(now time.Time) {
	if now.Sub(g.windowStart) > hotWindow {
		g.windowStart, g.heard = now, 0
	}
	g.heard++
	g.hot = g.held && (g.hot || g.heard >= hotCount)
	g.ring()
}

// opened records that the gate's holder let go.
func (g *gate) opened(now time.Time) {
	if now.Sub(g.lingerUntil) > maxLinger {
		g.linger = 0
	}
	g.linger = min(max(2*g.linger, minLinger), maxLinger)
	g.lingerUntil = now.Add(g.linger)
	if !g.held {
		g.guardedAt = time.Time{}
	}
	g.ring()
}

// answer ends the wait of those who asked for the gate.
func (g *gate) answer() {
	for _, done := range g.wanted {
		close(done)
	}
	g.wanted = nil
}
