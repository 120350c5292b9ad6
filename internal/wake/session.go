package wake

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"
)

// openedPrefix starts the notification that a gate was let go. No queue's name
// holds a control character, so no publisher sends it.
const openedPrefix = "\n"

// session is the state that a listener's goroutine shares with the watches. It
// outlives the connections that the goroutine makes.
type session struct {
	*Listener
	cancel context.CancelFunc
	done   chan struct{}

	mu        sync.Mutex
	gates     map[string]*gate
	watches   int
	listening bool
	// errands holds the queues whose gate is to be taken or let go.
	errands   map[string]struct{}
	interrupt context.CancelFunc // ends the wait for a notification
}

func startSession(l *Listener) *session {
	ctx, cancel := context.WithCancel(context.Background())
	s := &session{
		Listener: l, cancel: cancel, done: make(chan struct{}),
		gates: map[string]*gate{}, errands: map[string]struct{}{}, interrupt: func() {},
	}
	go func() {
		defer close(s.done)
		s.run(ctx)
	}()
	return s
}

func (s *session) stop(ctx context.Context) {
	s.cancel()
	select {
	case <-s.done:
	case <-ctx.Done():
	}
}

func (s *session) add(w *Watch) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.gates[w.queue] == nil {
		s.gates[w.queue] = &gate{}
	}
	g := s.gates[w.queue]
	g.watches = append(g.watches, w)
	s.watches++
}

func (s *session) remove(w *Watch) (last bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := s.gates[w.queue]
	g.watches = slices.DeleteFunc(g.watches, func(other *Watch) bool { return other == w })
	if len(g.watches) == 0 {
		s.errands[w.queue] = struct{}{}
		s.interrupt()
	}
	s.watches--
	return s.watches == 0
}

func (s *session) state(queue string) State {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch g := s.gates[queue]; {
	case !s.listening:
		return Deaf
	case !g.guardedAt.IsZero():
		return Guarded
	case time.Now().Before(g.lingerUntil):
		return Lingering
	}
	return Open
}

// requestPatience keeps a LISTEN connection that has gone silent from holding up polling.
const requestPatience = 250 * time.Millisecond

func (s *session) request(ctx context.Context, queue string) {
	done := make(chan struct{})
	s.mu.Lock()
	if !s.listening {
		s.mu.Unlock()
		return
	}
	g := s.gates[queue]
	g.wanted = append(g.wanted, done)
	s.errands[queue] = struct{}{}
	s.interrupt()
	s.mu.Unlock()
	select {
	case <-done:
	case <-ctx.Done():
	case <-time.After(requestPatience):
	}
}

func (s *session) unguarded(queue string, at time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := s.gates[queue]
	if g.guardedAt.IsZero() || g.guardedAt.After(at) {
		return
	}
	g.guardedAt = time.Time{}
	if g.held {
		// The server has dropped this session's lock, so the connection is in doubt.
		g.hot = true
		s.errands[queue] = struct{}{}
		s.interrupt()
	}
}

// setListening records that the connection came or went, and with it all gates.
// Nothing is kept for an absent listener, so every subscriber must look again.
func (s *session) setListening(listening bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.listening == listening {
		return
	}
	s.listening = listening
	for _, g := range s.gates {
		g.held, g.hot, g.guardedAt = false, false, time.Time{}
		g.answer()
		g.ring()
	}
}

// dispatch acts on a notification. own is whether this session sent it.
func (s *session) dispatch(payload string, own bool) {
	now := time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	queue, opened := strings.CutPrefix(payload, openedPrefix)
	switch g := s.gates[queue]; {
	case payload == "":
		for _, g := range s.gates {
			g.ring()
		}
	case g == nil || own:
	case opened:
		g.opened(now)
	default:
		if g.notified(now); g.hot {
			s.errands[queue] = struct{}{}
			s.interrupt()
		}
	}
}
