package main

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/postern-outbox/postern/benchmarks/internal/rig"
	"github.com/postern-outbox/postern/internal/dburl"
	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/subscriber"
)

// Subscribers poll briskly at first, so the count starts once they have settled.
const idleSettling, idleWindow = 3 * time.Second, 5 * time.Second

// idleWorkload is subscribers with default settings on an empty queue, each with
// a pool and a broker of its own. Its counts go by the clock, so they are not gated.
type idleWorkload struct {
	name     string
	replicas int
	pooler   bool
}

func idleWorkloads() []idleWorkload {
	return []idleWorkload{
		{"idle/replicas=1", 1, false},
		{"idle/replicas=10", 10, false},
		{"idle/replicas=1,pgbouncer", 1, true},
		{"idle/replicas=10,pgbouncer", 10, true},
	}
}

func printIdle(ctx context.Context, out io.Writer, server *pgserver.Server, chosen []idleWorkload) error {
	if len(chosen) == 0 {
		return nil
	}
	row := func(cells ...any) { _, _ = fmt.Fprintf(out, "%-34s%-13s%-11s%s\n", cells...) }
	_, _ = fmt.Fprintln(out)
	row("PER SUBSCRIBER AND SECOND", "round trips", "top-level", "nested")
	pooler, noPooler := server.PgBouncer(ctx)
	if noPooler == nil {
		defer pooler.Close()
	}
	for _, w := range chosen {
		addr := server.Addr()
		if w.pooler && noPooler != nil {
			row(w.name, "skipped", "", noPooler.Error())
			continue
		} else if w.pooler {
			addr = pooler.Addr()
		}
		err := withMeter(ctx, server, func(ctx context.Context, m *meter) error {
			if err := w.run(ctx, m, strings.Replace(m.db.URL, server.Addr(), addr, 1)); err != nil {
				return err
			}
			rate := func(prefix string) string {
				var total int64
				for name, n := range m.counts {
					if strings.HasPrefix(name, prefix) {
						total += n
					}
				}
				return fmt.Sprintf("%.2f", float64(total)/m.took.Seconds()/float64(w.replicas))
			}
			row(w.name, rate(roundTrips), rate(topLevel), rate(nested))
			return nil
		})
		if err != nil {
			return fmt.Errorf("%s: %w", w.name, err)
		}
	}
	return nil
}

func (w idleWorkload) run(ctx context.Context, m *meter, databaseURL string) error {
	replica := func(ctx context.Context) error {
		cfg, err := dburl.Parse(databaseURL)
		if err != nil {
			return err
		}
		m.countRoundTrips(cfg)
		pool, err := pgxpool.NewWithConfig(ctx, cfg)
		if err != nil {
			return err
		}
		defer pool.Close()
		return rig.Subscribe(ctx, pool, subscriber.Config{Handler: succeed})
	}
	return rig.While(ctx, func(ctx context.Context) error {
		replicas, ctx := errgroup.WithContext(ctx)
		for range w.replicas {
			replicas.Go(func() error { return replica(ctx) })
		}
		return replicas.Wait()
	}, func(ctx context.Context) error {
		if err := rig.Sleep(ctx, idleSettling); err != nil {
			return err
		}
		return m.count(ctx, 0, func() error { return rig.Sleep(ctx, idleWindow) })
	})
}
