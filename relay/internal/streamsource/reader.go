package streamsource

import (
	"context"
	"time"

	"github.com/postern-outbox/postern/internal/backoff"
	"github.com/postern-outbox/postern/internal/breaker"
	"github.com/postern-outbox/postern/internal/natsconn"
)

// linger is how long a partial batch waits for the rest of its fetch.
const linger = 5 * time.Millisecond

// reader is a running source.
type reader struct {
	config Config
	route  Route
	link   *natsconn.Link
	window window

	// session is nil while the consumer is not bound.
	session *session
	// consumerMade tells a consumer from a later one of the same name.
	consumerMade time.Time
	rebind       backoff.Reconnect
	rebindAt     time.Time
	// fetchSize shrinks the fetches on a slow link, and fetchMisses counts those in a row that got no answer.
	fetchSize   backoff.Size
	fetchMisses int
	// owed holds the acknowledgements that wait for a session.
	owed []string

	results chan writeResult
	writing int
	breaker breaker.Breaker
	// probing says which kinds of probe are under way, and troubled that the route was told of a trouble.
	probing  [breaker.Kinds]bool
	troubled bool
}

// Read feeds route until ctx ends or, if asked, the stream is drained.
func Read(ctx context.Context, config Config, link *natsconn.Link, route Route) {
	sr := &reader{
		config: config, route: route, link: link,
		results: make(chan writeResult, config.Concurrency),
		window: window{
			// Sinks copy what they write, so writes get only half of the bytes.
			batchBytes: max(1, config.MaxBytes/int64(2*config.Concurrency)), maxBytes: config.MaxBytes,
			held: map[uint64]*delivery{}, busyKeys: map[string]bool{},
		},
	}
	sr.run(ctx)
}

// alarm keeps the earliest of the times at which the loop has something to do.
type alarm struct{ at time.Time }

func (a *alarm) by(t time.Time) {
	if !t.IsZero() && t.Before(a.at) {
		a.at = t
	}
}

func (sr *reader) run(ctx context.Context) {
	// The Done channel of a context that cannot end is nil, which here means "stopping".
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	writeCtx, abortWrites := context.WithCancel(context.WithoutCancel(ctx))
	defer abortWrites()
	defer sr.handBack()
	timer := time.NewTimer(0)
	defer timer.Stop()
	stop := ctx.Done() // Nil once the relay is stopping.
	for {
		wake := alarm{at: time.Now().Add(time.Minute)}
		if stop != nil && sr.session == nil {
			sr.bind(ctx, &wake)
		}
		if sr.session != nil {
			if stop != nil && sr.drained(ctx) {
				return
			}
			if err := sr.tend(stop != nil, &wake); err != nil {
				sr.unbind(err)
				continue
			}
		}
		if writeCtx.Err() == nil {
			sr.dispatch(writeCtx, &wake)
		}
		if stop == nil && sr.writing == 0 {
			return
		}

		timer.Reset(time.Until(wake.at))
		select {
		case msg := <-sr.session.incoming():
			if err := sr.receive(msg); err != nil {
				sr.unbind(err)
			}
		case result := <-sr.results:
			sr.settle(result)
		case <-timer.C:
		case <-sr.session.lost():
			sr.unbind(sr.session.conn.LostError())
		case <-stop:
			stop = nil
			defer time.AfterFunc(sr.config.ShutdownTimeout*4/5, abortWrites).Stop()
			sr.stopFetching()
		case <-writeCtx.Done():
			// A sink that ignores its context is left behind.
			sr.awaitAbortedWrites()
			return
		}
	}
}

func (sr *reader) awaitAbortedWrites() {
	for grace := time.After(sr.config.ShutdownTimeout / 10); sr.writing > 0; {
		select {
		case result := <-sr.results:
			sr.settle(result)
		case <-grace:
			return
		}
	}
}
