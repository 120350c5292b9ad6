package relay

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/postern-outbox/postern/internal/backoff"
)

// regrowEvery is how often a bound is raised whatever the writes take, since a
// destination that is far away is slow at any size.
const regrowEvery = 30 * time.Second

// writeSize bounds the writes of a route, by count and by bytes, once one has timed out.
type writeSize struct {
	bounded atomic.Bool

	mu           sync.Mutex
	count, bytes backoff.Size
	regrowAt     time.Time
}

func (m *Message) size() int64 {
	n := len(m.ID) + len(m.Key) + len(m.Subject) + len(m.Payload)
	for name, value := range m.Headers {
		n += len(name) + len(value)
	}
	return int64(n)
}

func sizeOf(batch []Message) (bytes int64) {
	for i := range batch {
		bytes += batch[i].size()
	}
	return bytes
}

// fit returns how many of the first messages the next write may take, at least one.
func (s *writeSize) fit(batch []Message) int {
	if !s.bounded.Load() {
		return len(batch)
	}
	total := sizeOf(batch)
	s.mu.Lock()
	defer s.mu.Unlock()
	count, room := int(s.count.Of(int64(len(batch)))), s.bytes.Of(total)
	for n := range count {
		// The message that crosses the bound still goes, or equal messages could never double it.
		if room -= batch[n].size(); room <= 0 {
			return n + 1
		}
	}
	return count
}

func (s *writeSize) timedOut(batch []Message, took time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.count.TimedOut(int64(len(batch)), took)
	s.bytes.TimedOut(sizeOf(batch), took)
	s.regrowAt = time.Now().Add(regrowEvery)
	s.bounded.Store(true)
}

func (s *writeSize) succeeded(batch []Message, took time.Duration) {
	if !s.bounded.Load() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if now := time.Now(); now.After(s.regrowAt) {
		s.regrowAt, took = now.Add(regrowEvery), 0
	}
	s.count.Succeeded(int64(len(batch)), took)
	s.bytes.Succeeded(sizeOf(batch), took)
}
