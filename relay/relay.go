// Package relay carries messages from outbox queues and JetStream streams into
// sinks. A route is one source and one sink.
//
// Invariants:
//
//   - A source forgets a message only after its sink has stored it, or after it
//     has been stored as a dead letter.
//   - Two writes in flight never share a key.
//   - A failure counts against a message only if its destination is known to
//     work, so an outage dead-letters nothing. Package internal/breaker decides
//     that, for both sources.
//   - Routes share no lock, worker or window. A route whose source or sink is
//     down waits, says why, and resumes by itself.
package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/postern-outbox/postern/outbox/keyring"
)

// Config describes a relay. Zero means the default.
type Config struct {
	Routes []Route
	// Drain ends Run once every source is empty. It waits for retries and for
	// messages that other processes hold, but not for future timers. A route whose
	// sink refuses every message ends with an error, and leaves them in its source.
	Drain bool
	// ShutdownTimeout is how long writes may go on after Run's context has
	// ended. The default is 20 s.
	ShutdownTimeout time.Duration
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
	// Observe is called after each step of each batch, concurrently. It must not block.
	Observe func(Timing)
}

// Route carries the messages of one source into one sink.
type Route struct {
	// Name identifies the route in logs and metrics. The default is the name of
	// its queue, or STREAM/CONSUMER.
	Name   string
	Source Source
	// Sink stays open after the relay has stopped: its maker closes it.
	Sink Sink
	// Decrypt opens sealed payloads, and lets the others pass. A missing key makes
	// its messages wait; a corrupt message is dead-lettered.
	Decrypt *keyring.Ring
	// Encrypt seals every payload, after Decrypt.
	Encrypt *keyring.Ring
	// TrustRefusals dead-letters every message that the sink refuses, at once. By
	// default a run of more than five refusals is taken for an outage, such as a
	// wrong secret, and its messages wait until the sink has stored another.
	TrustRefusals bool
}

// Source is a [QueueSource] or a [StreamSource].
type Source interface {
	defaultName() string
	// open validates the source, and returns the function that feeds r until
	// its context ends or, if asked, the source is drained.
	open(r *route) (func(context.Context) error, error)
}

// Relay runs routes.
type Relay struct {
	config  Config
	routes  []*route
	started atomic.Bool
	// written counts the writes that have ended, on all routes.
	written atomic.Int64
}

// New checks the configuration. It connects to nothing.
func New(config Config) (*Relay, error) {
	if len(config.Routes) == 0 {
		return nil, errors.New("relay: no routes")
	}
	if config.ShutdownTimeout < 0 {
		return nil, errors.New("relay: ShutdownTimeout is negative")
	}
	config.ShutdownTimeout = cmp.Or(config.ShutdownTimeout, 20*time.Second)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	relay := &Relay{config: config}
	names := map[string]bool{}
	for i, spec := range config.Routes {
		if spec.Source == nil || spec.Sink == nil {
			return nil, fmt.Errorf("relay: route %d needs a source and a sink", i+1)
		}
		spec.Name = cmp.Or(spec.Name, spec.Source.defaultName())
		if names[spec.Name] {
			return nil, fmt.Errorf("relay: two routes are named %q: give each its own name", spec.Name)
		}
		names[spec.Name] = true
		r := newRoute(relay, spec)
		var err error
		if r.feed, err = spec.Source.open(r); err != nil {
			return nil, fmt.Errorf("route %q: %w", spec.Name, err)
		}
		relay.routes = append(relay.routes, r)
	}
	return relay, nil
}

// Run carries messages until ctx ends or, with Drain, until every source is
// empty. It then lets the writes in flight finish and hands the rest back.
//
// An outage never ends Run. It returns an error only for what waiting cannot
// mend, and can be called once.
func (r *Relay) Run(ctx context.Context) error {
	if r.started.Swap(true) {
		return errors.New("relay: Run was called twice")
	}
	errs := make([]error, len(r.routes))
	var routes sync.WaitGroup
	for i, route := range r.routes {
		routes.Go(func() {
			if err := route.run(ctx); err != nil {
				errs[i] = fmt.Errorf("route %q: %w", route.Name, err)
			}
		})
	}
	routes.Wait()
	return errors.Join(errs...)
}

// drained reports whether every route has ended, or has found its source empty
// since the last write of any route, which may have gone into that source.
func (r *Relay) drained() bool {
	written := r.written.Load()
	return !slices.ContainsFunc(r.routes, func(route *route) bool { return route.emptyUntil.Load() <= written })
}

// Status returns a snapshot of every route, in the order of the configuration.
// It does no I/O.
func (r *Relay) Status() []RouteStatus {
	status := make([]RouteStatus, len(r.routes))
	for i, route := range r.routes {
		status[i] = route.health.snapshot()
	}
	return status
}
