package subscriber_test

import (
	"context"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/migrations"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

func TestMessageArrivesWhole(t *testing.T) {
	r := newRig(t)
	sent := outbox.Message{
		Queue: rigQueue, ID: "id", Key: `k"\{,}`, Subject: "a.b", Headers: map[string]string{"n": "v\n"}, Payload: []byte{0, 255},
	}
	_, err := r.publisher.Publish(t.Context(), r.pool, sent, outbox.Message{Queue: rigQueue, ID: "bare"})
	require.NoError(t, err)
	published := scalar[time.Time](r, `SELECT min(created_at) FROM @schema@.messages`)

	s := r.drain(subscriber.Config{Handler: succeed, Workers: 1})
	got, bare := receive(t, s.results).Message, receive(t, s.results).Message
	require.Equal(t, sent, outbox.Message{Queue: got.Queue, ID: got.ID, Key: got.Key, Subject: got.Subject, Headers: got.Headers, Payload: got.Payload})
	require.True(t, published.Equal(got.PublishedAt))
	require.Equal(t, 1, got.Attempt)
	require.Equal(t, rigQueue, bare.Subject)
	require.Zero(t, r.remaining())
	require.Zero(t, scalar[int](r, `SELECT count(*) FROM @schema@.leases`))
}

func TestSubscribersShareAQueueWithoutRepeats(t *testing.T) {
	r := newRig(t)
	ids := numbered("m", 5000)
	r.publish("", ids...)
	var seen journal
	var all []*running
	for range 4 {
		all = append(all, r.start(subscriber.Config{Handler: seen.handle, LeaseSize: 50, Drain: true}))
	}
	for _, s := range all {
		require.NoError(t, receive(t, s.done))
	}
	require.Equal(t, ids, slices.Sorted(slices.Values(seen.list())))
}

func TestBatchesAreFullWhileMoreIsWaiting(t *testing.T) {
	for _, leaseSize := range []int{0, 10, 100} {
		t.Run(strconv.Itoa(leaseSize), func(t *testing.T) {
			r := newRig(t)
			r.publish("", numbered("m", 250)...)
			var sizes journal
			r.drain(subscriber.Config{
				BatchSize: 64, Workers: 1, LeaseSize: leaseSize,
				BatchHandler: func(_ context.Context, batch []*subscriber.Message) []error {
					sizes.add(strconv.Itoa(len(batch)))
					return nil
				},
			})
			require.Equal(t, []string{"64", "64", "64", "58"}, sizes.list())
		})
	}
}

func TestPartialBatchWaitsToFill(t *testing.T) {
	r := newRig(t)
	sizes, leased := make(chan int, 10), make(chan int, 10)
	r.start(subscriber.Config{
		BatchSize: 3, BatchWait: never,
		BatchHandler: func(_ context.Context, batch []*subscriber.Message) []error {
			sizes <- len(batch)
			return nil
		},
		Hooks: subscriber.Hooks{Leased: func(_ string, n int, _ time.Duration) { leased <- n }},
	})
	for _, id := range []string{"a", "b", "c"} {
		r.publish("", id)
		require.Equal(t, 1, receive(t, leased))
	}
	require.Equal(t, 3, receive(t, sizes))
}

func TestPartialBatchGoesWhenItsWaitHasPassed(t *testing.T) {
	r := newRig(t)
	r.publish("", "a")
	r.drain(subscriber.Config{
		BatchWait:    20 * time.Millisecond,
		BatchHandler: func(context.Context, []*subscriber.Message) []error { return nil },
	})
	require.Zero(t, r.remaining())
}

func TestLateCommitBehindTheCursorArrives(t *testing.T) {
	r := newRig(t)
	s := r.start(subscriber.Config{Handler: succeed, PollInterval: never})
	late := r.publishOpen("", "late")
	for _, id := range numbered("early", 5) {
		r.publish("", id)
		require.Equal(t, []string{id}, s.await(subscriber.Succeeded, 1))
	}
	require.NoError(t, late.Commit(t.Context()))
	require.Equal(t, []string{"late"}, s.await(subscriber.Succeeded, 1))
}

func TestMemoryIsBoundedByBytes(t *testing.T) {
	r := newRig(t)
	const size, limit = 100_000, 1_000_000
	for _, bytes := range append(slices.Repeat([]int{size}, 60), 3*limit) {
		_, err := r.publisher.Publish(t.Context(), r.pool, outbox.Message{Queue: rigQueue, Payload: make([]byte, bytes)})
		require.NoError(t, err)
	}
	var leased, handled, most atomic.Int64
	r.drain(subscriber.Config{
		MaxBytes: limit, LeaseSize: 1000, Workers: 1,
		Handler: func(context.Context, *subscriber.Message) error {
			most.Store(max(most.Load(), leased.Load()-handled.Add(1)+1))
			return nil
		},
		Hooks: subscriber.Hooks{Leased: func(_ string, n int, _ time.Duration) { leased.Add(int64(n)) }},
	})
	require.EqualValues(t, 61, handled.Load())
	require.LessOrEqual(t, most.Load(), int64(limit/size+1))
}

func TestSlowSubscriberLeavesWorkToOthers(t *testing.T) {
	r := newRig(t)
	r.publish("", numbered("m", 1000)...)
	slow := newBlocker()
	r.start(subscriber.Config{Handler: slow.handle, Workers: 2, ShutdownTimeout: time.Second})
	receive(t, slow.started)
	r.start(subscriber.Config{Handler: succeed}).await(subscriber.Succeeded, 990)
	close(slow.opened)
}

func TestFlushSizeOneStoresEachOutcomeBeforeTheNextMessage(t *testing.T) {
	r := newRig(t)
	r.publish("", numbered("m", 5)...)
	var left journal
	r.drain(subscriber.Config{Workers: 1, FlushSize: 1, Handler: func(context.Context, *subscriber.Message) error {
		left.add(strconv.Itoa(r.remaining()))
		return nil
	}})
	require.Equal(t, []string{"5", "4", "3", "2", "1"}, left.list())
}

func TestDrainWaitsForRetriesButNotForTimers(t *testing.T) {
	r := newRig(t)
	_, err := r.publisher.Publish(t.Context(), r.pool, outbox.Message{Queue: rigQueue, ID: "timer", Delay: never})
	require.NoError(t, err)
	r.publish("", "plain")
	r.publish("k", "keyed")
	r.drain(subscriber.Config{Handler: failFirst, Retry: subscriber.Constant(100 * time.Millisecond)})
	require.Equal(t, []string{"timer"}, scalar[[]string](r, `SELECT array_agg(id) FROM @schema@.messages`))
}

func TestServerDefaultIsolationDoesNotMatter(t *testing.T) {
	r := newRig(t)
	r.publish("k", numbered("m", 20)...)
	strict := testenv.Connect(t, testenv.URL(t), func(cfg *pgxpool.Config) {
		cfg.ConnConfig.RuntimeParams["default_transaction_isolation"] = "serializable"
	})
	s := r.startOn(r.broker(strict, ""), subscriber.Config{Handler: failFirst, Retry: subscriber.Constant(0)})
	require.Equal(t, numbered("m", 20), s.await(subscriber.Succeeded, 20))
}

func TestMissingSchemaSaysToMigrate(t *testing.T) {
	r := newRig(t)
	s := r.start(subscriber.Config{Handler: succeed, PollInterval: 20 * time.Millisecond})
	r.untilAsleep()
	elsewhere := testenv.Name()
	r.exec(`ALTER SCHEMA @schema@ RENAME TO ` + elsewhere)
	for _, s := range []*running{s, r.start(subscriber.Config{Handler: succeed})} {
		err := receive(t, s.done)
		require.ErrorIs(t, err, migrations.ErrNotMigrated)
		require.ErrorContains(t, err, "postern migrate up")
	}
	r.exec(`ALTER SCHEMA ` + elsewhere + ` RENAME TO @schema@`)
}

func TestFailingLeaseIsNotAnEmptyQueue(t *testing.T) {
	r := newRig(t)
	r.publish("", "a")
	r.exec(`ALTER TABLE @schema@.leases ADD CONSTRAINT broken CHECK (false)`)
	s := r.start(subscriber.Config{Handler: succeed, Drain: true})
	require.ErrorContains(t, receive(t, s.stalls), `"broken"`)
	r.exec(`ALTER TABLE @schema@.leases DROP CONSTRAINT broken`)
	require.NoError(t, receive(t, s.done))
	require.Zero(t, r.remaining())
}

func TestConfigNamesEachProblem(t *testing.T) {
	t.Parallel()
	err := subscriber.Config{Workers: -1, LeaseSize: 10_001, Lease: time.Millisecond, BatchSize: 5}.Validate()
	for _, want := range []string{"Queue is empty", "either Handler or", "Workers is negative", "LeaseSize is 10001", "Lease is 1ms", "need a BatchHandler"} {
		require.ErrorContains(t, err, want)
	}
}
