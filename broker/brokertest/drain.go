package brokertest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/migrations"
	"github.com/postern-outbox/postern/subscriber"
)

// lookInterval is how often Drain looks at the queue.
const lookInterval = 5 * time.Millisecond

// advanceStatement runs in the turn of queue $1, taken at $2. If nothing is leased or
// ready, it moves every due time back by as much as makes the next timer due, or all
// retries if they come sooner. It returns whether anything is left to deliver.
const advanceStatement = `
WITH busy AS (
	SELECT FROM @schema@.messages m WHERE m.queue = $1::text AND (
		m.seq IN (SELECT unnest(l.seqs) FROM @schema@.leases l WHERE l.queue = $1::text)
		OR coalesce(m.due_at <= $2::timestamptz, true) AND NOT EXISTS (
			SELECT FROM @schema@.waiting_keys w WHERE w.queue = $1::text AND w.key = m.key AND w.due_at > $2::timestamptz))
	LIMIT 1
), future AS (
	SELECT due_at, returned_by IS NULL AS timer FROM @schema@.messages WHERE queue = $1::text AND due_at > $2::timestamptz
	UNION ALL
	SELECT due_at, false FROM @schema@.waiting_keys WHERE queue = $1::text AND due_at > $2::timestamptz AND isfinite(due_at)
), jump AS (
	SELECT make_interval(secs => extract(epoch FROM
		least(min(due_at) FILTER (WHERE timer), max(due_at) FILTER (WHERE NOT timer)) - $2::timestamptz)) AS span
	FROM future HAVING count(*) > 0 AND NOT EXISTS (SELECT FROM busy)
), timers AS (
	UPDATE @schema@.messages SET due_at = greatest(due_at - jump.span, $2::timestamptz)
	FROM jump WHERE queue = $1::text AND due_at > $2::timestamptz
), keys AS (
	UPDATE @schema@.waiting_keys SET due_at = greatest(due_at - jump.span, $2::timestamptz)
	FROM jump WHERE queue = $1::text AND due_at > $2::timestamptz AND isfinite(due_at)
)
SELECT EXISTS (SELECT FROM busy) OR EXISTS (SELECT FROM future), (SELECT @schema@._wake(ARRAY[$1::text], 'always') FROM jump)::text`

const turnStatement = `SELECT @schema@._take_turn($1::text)`

// Drain runs a real subscriber until its queue is empty, but for held keys, and returns
// the outcome of every delivery. Whenever nothing is ready it skips ahead to the next
// timer, retry or snooze, so these fire in their order and at once.
//
// It sees committed messages only. It fails the test if the queue is not empty after
// [Config.Timeout], as when a handler snoozes for ever.
func Drain(t testing.TB, pool *pgxpool.Pool, cfg Config, sub subscriber.Config) []subscriber.Result {
	t.Helper()
	logger := slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	b, err := broker.New(pool, broker.Config{Schema: cfg.Schema, Logger: logger})
	if err = cmp.Or(err, sub.Validate(), migrations.Ready(t.Context(), pool, cfg.Schema)); err != nil {
		t.Fatalf("brokertest: %v", err)
	}
	var (
		turn, advance = cfg.render(t, turnStatement), cfg.render(t, advanceStatement)
		timeout       = cmp.Or(cfg.Timeout, 30*time.Second)
		theirs        = sub.Hooks.Flushed

		mu      sync.Mutex
		results []subscriber.Result
	)
	sub.Drain, sub.PollInterval = false, 10*lookInterval
	sub.Hooks.Flushed = func(queue string, flushed []subscriber.Result, took time.Duration) {
		mu.Lock()
		results = append(results, flushed...)
		mu.Unlock()
		if theirs != nil {
			theirs(queue, flushed, took)
		}
	}

	ctx, stop := context.WithTimeout(t.Context(), timeout)
	defer stop()
	stopped := make(chan error, 1)
	go func() {
		stopped <- b.Subscribe(ctx, sub)
		stop()
	}()
	err = advanceUntilEmpty(ctx, pool, turn, advance, sub.Queue)
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		err = fmt.Errorf("it is not empty after %v; is it paused, or does the handler keep a message coming back?", timeout)
	}
	stop()
	if err = cmp.Or(<-stopped, err); err != nil {
		t.Fatalf("brokertest: drain queue %q: %v", sub.Queue, err)
	}
	return results
}

func advanceUntilEmpty(ctx context.Context, pool *pgxpool.Pool, turn, advance, queue string) error {
	for {
		var left bool
		err := pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
			var now time.Time
			if err := tx.QueryRow(ctx, turn, queue).Scan(&now); err != nil {
				return err
			}
			return tx.QueryRow(ctx, advance, queue, now).Scan(&left, nil)
		})
		if err != nil || !left {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(lookInterval):
		}
	}
}
