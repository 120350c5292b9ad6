// Package wake tells idle subscribers that a message has been published.
//
// Publishers notify only while the queue's wake-up lock, an advisory lock, is held
// exclusively. Otherwise they hold it shared until they commit. So once a
// subscriber knows that the lock is held, one more look at the queue is enough:
// everything after that comes with a notification.
//
// Whoever releases a wake-up lock says so with a notification, because other
// subscribers may be asleep and relying on it. It is released when notifications
// come fast enough to slow the publishers' commits; subscribers then poll briskly.
package wake

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/internal/schema"
)

// Listener keeps one LISTEN connection for as long as it has watches.
type Listener struct {
	pool   *pgxpool.Pool
	direct *pgx.ConnConfig // nil: connect as the pool does
	schema schema.Name
	logger *slog.Logger

	mu      sync.Mutex
	session *session
}

// NewListener does not connect. With a nil direct, it connects as the pool does.
func NewListener(pool *pgxpool.Pool, direct *pgx.ConnConfig, name schema.Name, logger *slog.Logger) *Listener {
	return &Listener{pool: pool, direct: direct, schema: name, logger: logger}
}

// Watch is one subscriber's interest in a queue.
type Watch struct {
	// C receives when the queue is worth a look. Signals that nobody took are merged.
	C <-chan struct{}

	signal   chan struct{}
	queue    string
	listener *Listener
	session  *session
}

// Watch starts to watch queue. Close the watch when done.
func (l *Listener) Watch(queue string) *Watch {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.session == nil {
		l.session = startSession(l)
	}
	signal := make(chan struct{}, 1)
	w := &Watch{C: signal, signal: signal, queue: queue, listener: l, session: l.session}
	l.session.add(w)
	return w
}

// Close ends the watch. The last one also ends the connection, and waits for that until ctx ends.
func (w *Watch) Close(ctx context.Context) {
	l := w.listener
	l.mu.Lock()
	last := w.session.remove(w)
	if last {
		l.session = nil
	}
	l.mu.Unlock()
	if last {
		w.session.stop(ctx)
	}
}

func (w *Watch) ring() {
	select {
	case w.signal <- struct{}{}:
	default:
	}
}

// State is what is known of a queue's wake-up lock.
type State int

const (
	// Deaf means that there is no LISTEN connection, so only polling finds messages.
	Deaf State = iota
	// Unlocked means that publishers do not notify, and the lock is worth a try.
	Unlocked
	// Lingering means that the lock was released a moment ago, and is to be left free.
	Lingering
	// Locked means that this or another process holds the lock.
	Locked
)

// State costs no statement.
func (w *Watch) State() State { return w.session.state(w.queue) }

// TryLock tries for the lock, and returns Unlocked if a publisher's transaction keeps it out.
func (w *Watch) TryLock(ctx context.Context) State {
	w.session.request(ctx, w.queue)
	return w.State()
}

// FoundUnlocked reports that a poll begun at the given time found nobody holding the lock.
func (w *Watch) FoundUnlocked(at time.Time) { w.session.unlocked(w.queue, at) }
