package subscriber_test

import (
	"context"
	"fmt"
	"hash/fnv"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

// crowd has subscribers, each as if in its own process, work through a queue whose
// handler fails half the time. It returns how many claims they made.
func crowd(t testing.TB, subscribers, messages, keys int) (claims int) {
	server := testenv.Server(t, pgserver.Config{NoFsync: true, StatStatements: true, Settings: map[string]string{"max_connections": "200"}})
	pool := testenv.Connect(t, server.URL())
	name := testenv.Schema(t, pool)
	_, err := pool.Exec(t.Context(), fmt.Sprintf(
		`SELECT %s.publish('jobs', '', id => n::text, key => (n %% nullif(%d, 0))::text) FROM generate_series(1, %d) n`, name, keys, messages))
	require.NoError(t, err)

	var (
		succeeded sync.Map
		repeats   atomic.Int64
		left      atomic.Int64
	)
	left.Store(int64(messages))
	ctx, stop := context.WithTimeout(t.Context(), patience)
	defer stop()
	handle := func(_ context.Context, batch []*subscriber.Message) []error {
		errs, failed := make([]error, len(batch)), map[string]bool{}
		for i, m := range batch {
			coin := fnv.New32a()
			fmt.Fprint(coin, m.Attempt, " ", m.ID, " ", m.Attempt)
			if failed[m.Key] || coin.Sum32()>>13&1 == 0 {
				errs[i], failed[m.Key] = errBoom, m.Key != ""
			} else if _, again := succeeded.LoadOrStore(m.ID, true); again {
				repeats.Add(1)
			} else if left.Add(-1) == 0 {
				stop()
			}
		}
		return errs
	}
	var running errgroup.Group
	for range subscribers {
		own := testenv.Connect(t, server.URL(), func(cfg *pgxpool.Config) { cfg.MaxConns = 3 })
		b, err := broker.New(own, broker.Config{Schema: name, Logger: slog.New(slog.DiscardHandler)})
		require.NoError(t, err)
		running.Go(func() error {
			return b.Subscribe(ctx, subscriber.Config{
				Queue: rigQueue, BatchHandler: handle, MaxAttempts: 1000, Retry: subscriber.Exponential(20*time.Millisecond, 100*time.Millisecond),
			})
		})
	}
	if b, timed := t.(*testing.B); timed {
		b.StartTimer()
	}
	require.NoError(t, running.Wait())
	if b, timed := t.(*testing.B); timed {
		b.StopTimer()
	}
	require.Zero(t, left.Load())
	require.Zero(t, repeats.Load())
	require.NoError(t, pool.QueryRow(t.Context(), `SELECT sum(calls) FROM pg_stat_statements WHERE toplevel AND query ~ '\._lease_(batch|one)\('`).Scan(&claims))
	return claims
}

func TestManySubscribersRepeatNothingThroughFailures(t *testing.T) {
	t.Parallel()
	crowd(t, 20, 2000, 200)
}

// BenchmarkCrowd compares twenty subscribers of one queue with one.
func BenchmarkCrowd(b *testing.B) {
	for _, keys := range []int{0, 200} {
		for _, subscribers := range []int{1, 20} {
			b.Run(fmt.Sprintf("keys=%d/subscribers=%d", keys, subscribers), func(b *testing.B) {
				b.StopTimer()
				claims := 0
				for range b.N {
					claims += crowd(b, subscribers, 10_000, keys)
				}
				b.ReportMetric(float64(claims)/float64(b.N), "claims/op")
			})
		}
	}
}
