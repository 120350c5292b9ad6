package wake

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"
)

// releasedPrefix starts the notification that a lock was released. No queue's name
// holds a control character, so no publisher sends it.
const releasedPrefix = "\n"

// session is the state that a listener's goroutine shares with the watches. It
// outlives the connections that the goroutine makes.
type session struct {
	*Listener
	cancel context.CancelFunc
	done   chan struct{}

	mu        sync.Mutex
	locks     map[string]*wakeLock
	watches   int
	listening bool
	// pending holds the queues whose lock is to be taken or released.
	pending   map[string]struct{}
	interrupt context.CancelFunc // ends the wait for a notification
}

func startSession(l *Listener) *session {
	ctx, cancel := context.WithCancel(context.Background())
	s := &session{
		Listener: l, cancel: cancel, done: make(chan struct{}),
		locks: map[string]*wakeLock{}, pending: map[string]struct{}{}, interrupt: func() {},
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
	if s.locks[w.queue] == nil {
		s.locks[w.queue] = &wakeLock{}
	}
	lock := s.locks[w.queue]
	lock.watches = append(lock.watches, w)
	s.watches++
}

func (s *session) remove(w *Watch) (last bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	lock := s.locks[w.queue]
	lock.watches = slices.DeleteFunc(lock.watches, func(other *Watch) bool { return other == w })
	if len(lock.watches) == 0 {
		s.pending[w.queue] = struct{}{}
		s.interrupt()
	}
	s.watches--
	return s.watches == 0
}

func (s *session) state(queue string) State {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch lock := s.locks[queue]; {
	case !s.listening:
		return Deaf
	case !lock.lockedAt.IsZero():
		return Locked
	case time.Now().Before(lock.lingerUntil):
		return Lingering
	}
	return Unlocked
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
	lock := s.locks[queue]
	lock.wanted = append(lock.wanted, done)
	s.pending[queue] = struct{}{}
	s.interrupt()
	s.mu.Unlock()
	select {
	case <-done:
	case <-ctx.Done():
	case <-time.After(requestPatience):
	}
}

func (s *session) unlocked(queue string, at time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	lock := s.locks[queue]
	if lock.lockedAt.IsZero() || lock.lockedAt.After(at) {
		return
	}
	lock.lockedAt = time.Time{}
	if lock.held {
		// The server has dropped this session's lock, so the connection is in doubt.
		lock.hot = true
		s.pending[queue] = struct{}{}
		s.interrupt()
	}
}

// setListening records that the connection came or went, and with it all locks.
// Nothing is kept for an absent listener, so every subscriber must look again.
func (s *session) setListening(listening bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.listening == listening {
		return
	}
	s.listening = listening
	for _, lock := range s.locks {
		lock.held, lock.hot, lock.lockedAt = false, false, time.Time{}
		lock.answer()
		lock.ring()
	}
}

// dispatch acts on a notification. own is whether this session sent it.
func (s *session) dispatch(payload string, own bool) {
	now := time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	queue, released := strings.CutPrefix(payload, releasedPrefix)
	switch lock := s.locks[queue]; {
	case payload == "":
		for _, lock := range s.locks {
			lock.ring()
		}
	case lock == nil || own:
	case released:
		lock.released(now)
	default:
		if lock.notified(now); lock.hot {
			s.pending[queue] = struct{}{}
			s.interrupt()
		}
	}
}
