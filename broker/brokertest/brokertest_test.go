package brokertest_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker/brokertest"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type rig struct {
	*outbox.Publisher
	t    *testing.T
	pool *pgxpool.Pool
	cfg  brokertest.Config
}

func newRig(t *testing.T) rig {
	t.Parallel()
	pool := testenv.Pool(t)
	cfg := brokertest.Config{Schema: testenv.Schema(t, pool), Timeout: time.Minute}
	publisher, err := outbox.New(outbox.Config{Schema: cfg.Schema})
	require.NoError(t, err)
	return rig{publisher, t, pool, cfg}
}

func (r rig) publish(tx outbox.Querier, msgs ...outbox.Message) {
	_, err := r.Publish(r.t.Context(), tx, msgs...)
	require.NoError(r.t, err)
}

// failingTB notes a fatal error rather than fail the real test.
type failingTB struct {
	testing.TB
	failure string
}

func (f *failingTB) Fatalf(format string, args ...any) {
	f.failure = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func failureOf(t *testing.T, test func(testing.TB)) string {
	f := &failingTB{TB: t}
	var running sync.WaitGroup
	running.Go(func() { test(f) })
	running.Wait()
	return f.failure
}

func TestPublishedIsRightInAnotherClientEncoding(t *testing.T) {
	r, ctx := newRig(t), t.Context()
	tx, err := r.pool.Begin(ctx)
	require.NoError(t, err)
	defer tx.Rollback(ctx)
	_, err = tx.Exec(ctx, "SET LOCAL client_encoding = 'LATIN1'")
	require.NoError(t, err)
	r.publish(tx, outbox.Message{Queue: "Zoë", Key: "東京"})
	brokertest.Published(t, tx, r.cfg).Require(t, outbox.Message{Queue: "Zoë", Key: "東京"})
}

func TestPublishedShowsOnlyItsOwnTransaction(t *testing.T) {
	r, ctx := newRig(t), t.Context()
	r.publish(r.pool, outbox.Message{Queue: "before"})
	full := outbox.Message{
		Queue: "q", ID: "id", Subject: "s", DedupKey: "d", Headers: map[string]string{"h": "v"},
		Payload: make([]byte, 200), DeliverAt: time.Now().AddDate(1, 0, 0),
	}
	require.NoError(t, pgx.BeginFunc(ctx, r.pool, func(tx pgx.Tx) error {
		brokertest.Published(t, tx, r.cfg).Require(t)
		r.publish(tx, full)
		r.publish(r.pool, outbox.Message{Queue: "meanwhile"})
		for _, end := range []error{errors.New("undo"), nil} {
			require.Equal(t, end, pgx.BeginFunc(ctx, tx, func(savepoint pgx.Tx) error {
				r.publish(savepoint, outbox.Message{Queue: "savepoint", Delay: time.Hour})
				return end
			}))
		}
		_, err := tx.Exec(ctx, `SELECT `+r.cfg.Schema+`.publish('sql', '{"b":1,"a":2}'::jsonb, key => 'k')`)
		brokertest.Published(t, tx, r.cfg).Require(t, full,
			outbox.Message{Queue: "savepoint", Subject: "savepoint", Delay: time.Hour},
			outbox.Message{Key: "k", Payload: []byte(`{"b":1,"a":2}`)})
		return err
	}))

	db := stdlib.OpenDBFromPool(r.pool)
	defer db.Close()
	tx, err := db.BeginTx(ctx, nil)
	require.NoError(t, err)
	defer tx.Rollback()
	_, err = r.PublishSQL(ctx, tx, outbox.Message{Queue: "last"})
	require.NoError(t, err)
	brokertest.PublishedSQL(t, tx, r.cfg).Require(t, outbox.Message{Queue: "last"})
}

func TestRequireNamesTheDifference(t *testing.T) {
	got := brokertest.Messages{{Queue: "q", Payload: []byte(`{"n": 12345678901234567890}`), DeliverAt: time.Now().Add(time.Hour)}}
	for complaint, want := range map[string][]outbox.Message{
		"1 messages were published, want 0": nil,
		`Queue is "q", want "other"`:        {{Queue: "other"}},
		"Payload is":                        {{Payload: []byte(`{"n": 12345678901234567891}`)}},
		"Headers are":                       {{Headers: map[string]string{"h": ""}}},
		"DeliverAt is":                      {{DeliverAt: time.Now()}},
		"it is due in":                      {{Delay: time.Minute}},
	} {
		require.Contains(t, failureOf(t, func(t testing.TB) { got.Require(t, want...) }), complaint)
	}
}

func TestRecorderActsLikeAPublisher(t *testing.T) {
	ctx, timer := t.Context(), outbox.Message{Queue: "q", DedupKey: "d", Delay: time.Hour}
	var recorder brokertest.Recorder
	_, err := recorder.Publish(ctx, nil, timer, outbox.Message{Queue: "q", Key: "\x00"})
	require.ErrorIs(t, err, outbox.ErrInvalid)
	receipts, err := recorder.PublishSQL(ctx, nil, timer, timer, outbox.Message{Queue: "other", DedupKey: "d"})
	require.NoError(t, err)
	require.True(t, receipts[1].Duplicate)
	recorder.Messages().Require(t, timer, outbox.Message{Queue: "other", ID: receipts[2].ID})

	for _, want := range []outbox.CancelResult{outbox.Cancelled, outbox.NotFound} {
		result, err := recorder.CancelSQL(ctx, nil, "q", "d")
		require.NoError(t, err)
		require.Equal(t, want, result)
	}
	_, err = recorder.Cancel(ctx, nil, "q", "")
	require.ErrorIs(t, err, outbox.ErrInvalid)
	recorder.Messages().Require(t, outbox.Message{Queue: "other"})
}

func TestDrainSkipsAheadInTheOrderOfTime(t *testing.T) {
	r := newRig(t)
	r.publish(r.pool,
		outbox.Message{Queue: "q", ID: "in a year", Delay: 365 * 24 * time.Hour},
		outbox.Message{Queue: "q", ID: "cancelled", Delay: time.Minute, DedupKey: "d"},
		outbox.Message{Queue: "q", ID: "in 90 minutes", Delay: 90 * time.Minute},
		outbox.Message{Queue: "q", ID: "hourly", Key: "k"},
		outbox.Message{Queue: "q", ID: "behind", Key: "k"},
		outbox.Message{Queue: "q", ID: "held", Key: "k"})
	var calls []string
	results := brokertest.Drain(t, r.pool, r.cfg, subscriber.Config{
		Queue: "q", Workers: 1, Retry: subscriber.Constant(time.Hour), HoldKeys: true,
		Handler: func(ctx context.Context, m *subscriber.Message) error {
			calls = append(calls, m.ID)
			switch {
			case m.ID == "hourly" && m.Attempt < 3:
				_, err := r.Cancel(ctx, r.pool, "q", "d")
				return errors.Join(errors.New("not yet"), err)
			case m.ID == "behind":
				return subscriber.Reject(errors.New("no"))
			case m.ID == "in a year" && m.Attempt == 1:
				return errors.New("once")
			}
			return nil
		},
	})
	require.Equal(t, []string{"hourly", "hourly", "in 90 minutes", "hourly", "behind", "in a year", "in a year"}, calls)
	counts := map[subscriber.Outcome]int{}
	for _, result := range results {
		counts[result.Outcome]++
	}
	require.Equal(t, []int{3, 3, 1}, []int{counts[subscriber.Succeeded], counts[subscriber.Retried], counts[subscriber.DeadLettered]})
}

func TestDrainFailsRatherThanHang(t *testing.T) {
	r := newRig(t)
	r.publish(r.pool, outbox.Message{Queue: "q"})
	snoozer := subscriber.Config{Queue: "q", Handler: func(context.Context, *subscriber.Message) error { return subscriber.Snooze(time.Hour) }}
	drain := func(cfg brokertest.Config, sub subscriber.Config) string {
		return failureOf(t, func(t testing.TB) { brokertest.Drain(t, r.pool, cfg, sub) })
	}
	require.Contains(t, drain(brokertest.Config{Schema: r.cfg.Schema, Timeout: 300 * time.Millisecond}, snoozer), "not empty after 300ms")
	require.Contains(t, drain(r.cfg, subscriber.Config{Queue: "q"}), "Handler")
	require.Contains(t, drain(brokertest.Config{Schema: "absent"}, snoozer), "migrate up")
}
