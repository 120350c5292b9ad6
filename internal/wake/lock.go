package wake

import "time"

const (
	// A lock that draws this many notifications within hotWindow is released.
	hotCount  = 8
	hotWindow = 100 * time.Millisecond
	// The lock then stays free for a time that doubles while it keeps running hot.
	minLinger = 100 * time.Millisecond
	maxLinger = 2 * time.Second
)

// wakeLock is a session's knowledge of one queue's wake-up lock.
type wakeLock struct {
	watches []*Watch

	held     bool      // by this session
	lockedAt time.Time // when some session was last found to hold it; zero if none does
	wanted   []chan struct{}

	windowStart time.Time
	heard       int // notifications since windowStart
	hot         bool

	linger      time.Duration
	lingerUntil time.Time
}

func (lock *wakeLock) ring() {
	for _, w := range lock.watches {
		w.ring()
	}
}

func (lock *wakeLock) notified(now time.Time) {
	if now.Sub(lock.windowStart) > hotWindow {
		lock.windowStart, lock.heard = now, 0
	}
	lock.heard++
	lock.hot = lock.held && (lock.hot || lock.heard >= hotCount)
	lock.ring()
}

// released records that the lock's holder let go.
func (lock *wakeLock) released(now time.Time) {
	if now.Sub(lock.lingerUntil) > maxLinger {
		lock.linger = 0
	}
	lock.linger = min(max(2*lock.linger, minLinger), maxLinger)
	lock.lingerUntil = now.Add(lock.linger)
	if !lock.held {
		lock.lockedAt = time.Time{}
	}
	lock.ring()
}

// answer ends the wait of those who asked for the lock.
func (lock *wakeLock) answer() {
	for _, done := range lock.wanted {
		close(done)
	}
	lock.wanted = nil
}
