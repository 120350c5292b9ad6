package subscriber_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	_ "github.com/jackc/pgx/v5/stdlib"
	_ "github.com/lib/pq"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/subscriber"
)

var errBoom = errors.New("boom")

func failFirst(_ context.Context, m *subscriber.Message) error {
	if m.Attempt == 1 {
		return errBoom
	}
	return nil
}

func TestFailuresRetryAndThenDie(t *testing.T) {
	for name, c := range map[string]struct {
		handle func(context.Context) error
		want   string
	}{
		"panic":   {func(context.Context) error { panic("oh\x00no") }, "the handler panicked: oh?no"},
		"goexit":  {func(context.Context) error { runtime.Goexit(); return nil }, "the handler ended its goroutine"},
		"bytes":   {func(context.Context) error { return errors.New("a\x00b\xffc\"\\") }, `a?b?c"\`},
		"null":    {func(context.Context) error { return errors.New("NULL") }, "NULL"},
		"huge":    {func(context.Context) error { return errors.New(strings.Repeat("é", 5<<20)) }, strings.Repeat("é", 2046) + "…"},
		"timeout": {func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }, "context deadline exceeded"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.publish("", "a")
			var calls atomic.Int64
			r.drain(subscriber.Config{
				MaxAttempts: 3, Retry: subscriber.Constant(0), Workers: 1, Timeout: 20 * time.Millisecond,
				Handler: func(ctx context.Context, _ *subscriber.Message) error {
					calls.Add(1)
					return c.handle(ctx)
				},
			})
			require.EqualValues(t, 3, calls.Load())
			require.Equal(t, "3 "+c.want, scalar[string](r, `SELECT attempts || ' ' || error FROM @schema@.dead_letters`))
			require.Zero(t, r.remaining())
		})
	}
}

func TestHandlerSteersItsOutcome(t *testing.T) {
	r := newRig(t)
	r.publish("", "later", "snooze", "reject")
	s := r.start(subscriber.Config{Retry: subscriber.NoRetry(), Handler: func(_ context.Context, m *subscriber.Message) error {
		return fmt.Errorf("wrapped: %w", map[string]error{
			"later": subscriber.RetryAfter(never, errBoom), "snooze": subscriber.Snooze(2 * never), "reject": subscriber.Reject(errBoom),
		}[m.ID])
	}})
	outcomes := map[string]string{}
	for range 3 {
		result := receive(t, s.results)
		outcomes[result.Message.ID] = result.Outcome.String()
	}
	require.Equal(t, map[string]string{"later": "retried", "snooze": "released", "reject": "dead_lettered"}, outcomes)
	require.Equal(t, []string{"later 1 1", "snooze 0 2"}, scalar[[]string](r,
		`SELECT array_agg(concat_ws(' ', id, attempts, round(extract(epoch FROM due_at - now()) / 3600)) ORDER BY id) FROM @schema@.messages`))
	require.Equal(t, "wrapped: boom", scalar[string](r, `SELECT error FROM @schema@.dead_letters`))
}

func TestWrongNumberOfOutcomesFailsTheBatch(t *testing.T) {
	r := newRig(t)
	r.publish("", "a", "b")
	r.drain(subscriber.Config{MaxAttempts: 1, BatchHandler: func(context.Context, []*subscriber.Message) []error { return []error{nil} }})
	require.Equal(t, 2, scalar[int](r, `SELECT count(*) FROM @schema@.dead_letters WHERE error LIKE '%1 outcomes for 2 messages%'`))
}

func TestPauseSpendsNoAttemptAndProbes(t *testing.T) {
	r := newRig(t)
	r.publish("", numbered("m", 100)...)
	r.publish("k", numbered("k", 100)...)
	var repaired atomic.Bool
	sizes := make(chan int, 1000)
	s := r.start(subscriber.Config{MaxAttempts: 1, Workers: 1, Drain: true, BatchHandler: func(_ context.Context, batch []*subscriber.Message) []error {
		if repaired.Load() {
			return nil
		}
		sizes <- len(batch)
		errs := make([]error, len(batch))
		for i := range errs {
			errs[i] = subscriber.Pause(0, errBoom)
		}
		return errs
	}})
	require.Equal(t, []int{200, 1, 1, 1}, []int{receive(t, sizes), receive(t, sizes), receive(t, sizes), receive(t, sizes)})
	require.Equal(t, errBoom, receive(t, s.stalls))
	repaired.Store(true)
	require.NoError(t, receive(t, s.stalls))
	require.NoError(t, receive(t, s.done))
	require.Len(t, s.await(subscriber.Succeeded, 200), 200)
	require.Zero(t, scalar[int](r, `SELECT count(*) FROM @schema@.dead_letters`))
}

func TestDeferredOutcomeFreesTheWorkerButNotTheKey(t *testing.T) {
	r := newRig(t)
	r.publish("k", "first", "second")
	r.publish("", "other")
	settlers := make(chan func(error), 2)
	s := r.start(subscriber.Config{Workers: 1, Retry: subscriber.Constant(0), Handler: func(_ context.Context, m *subscriber.Message) error {
		if m.ID == "first" {
			settlers <- m.Defer()
		}
		return nil
	}})
	require.Equal(t, []string{"other"}, s.await(subscriber.Succeeded, 1))
	receive(t, settlers)(errBoom)
	settle := receive(t, settlers)
	settle(nil)
	settle(errBoom) // too late
	require.Equal(t, []string{"first", "second"}, s.await(subscriber.Succeeded, 2))
}

func TestAckTxCommitsOrFailsWithTheHandlersWrites(t *testing.T) {
	// Each runs write and the acknowledgement in a transaction, and commits unless verdict fails.
	type transaction func(ctx context.Context, r *rig, m *subscriber.Message, write string, verdict error) error
	throughSQL := func(driver string) transaction {
		return func(ctx context.Context, r *rig, m *subscriber.Message, write string, verdict error) error {
			db, err := sql.Open(driver, r.pool.Config().ConnString())
			if err != nil {
				return err
			}
			defer db.Close()
			tx, err := db.BeginTx(ctx, nil)
			if err != nil {
				return err
			}
			_, err = tx.ExecContext(ctx, write)
			if err = errors.Join(err, m.AckSQLTx(ctx, tx), verdict); err != nil {
				return errors.Join(err, tx.Rollback())
			}
			return tx.Commit()
		}
	}
	for name, run := range map[string]transaction{
		"pgx": func(ctx context.Context, r *rig, m *subscriber.Message, write string, verdict error) error {
			return pgx.BeginFunc(ctx, r.pool, func(tx pgx.Tx) error {
				_, err := tx.Exec(ctx, write)
				return errors.Join(err, m.AckTx(ctx, tx), verdict)
			})
		},
		"database/sql over pgx":    throughSQL("pgx"),
		"database/sql over lib/pq": throughSQL("postgres"),
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.exec(`CREATE TABLE @schema@.effects (n serial)`)
			r.publish("", "a")
			leftAfter := make(chan int, 2)
			s := r.drain(subscriber.Config{Retry: subscriber.Constant(0), MaxAttempts: 2, Handler: func(ctx context.Context, m *subscriber.Message) (err error) {
				if m.Attempt == 1 {
					err = errBoom
				}
				err = run(ctx, r, m, r.schema.Render(`INSERT INTO @schema@.effects DEFAULT VALUES`), err)
				leftAfter <- r.remaining()
				return err
			}})
			require.Equal(t, subscriber.Retried, receive(t, s.results).Outcome)
			require.Equal(t, subscriber.Succeeded, receive(t, s.results).Outcome)
			require.Equal(t, []int{1, 0}, []int{<-leftAfter, <-leftAfter}, "the commit deletes the message, not the flush")
			require.Equal(t, []int{2}, scalar[[]int](r, `SELECT array_agg(n) FROM @schema@.effects`))
		})
	}
}

func TestMiddlewareWrapsFromTheOutside(t *testing.T) {
	r := newRig(t)
	r.publish("", "handler")
	var calls journal
	note := func(name string) subscriber.Middleware {
		return func(next subscriber.Handler) subscriber.Handler {
			return func(ctx context.Context, m *subscriber.Message) error {
				calls.add(name)
				return next(ctx, m)
			}
		}
	}
	r.drain(subscriber.Config{Handler: calls.handle, Middleware: []subscriber.Middleware{note("outer"), note("inner")}})
	require.Equal(t, []string{"outer", "inner", "handler"}, calls.list())
}

func TestRetryPolicies(t *testing.T) {
	t.Parallel()
	delay := func(policy subscriber.RetryPolicy, attempt int) time.Duration {
		d, retry := policy(attempt, errBoom)
		require.True(t, retry)
		return d
	}
	exponential, linear := subscriber.Exponential(time.Second, 5*time.Minute), subscriber.Linear(time.Hour, 5*time.Hour)
	require.InEpsilon(t, 4*time.Second, delay(exponential, 3), 0.2)
	require.NotEqual(t, delay(exponential, 3), delay(exponential, 3))
	require.Equal(t, 5*time.Minute, delay(exponential, 10_000))
	require.Equal(t, 3*time.Hour, delay(linear, 3))
	require.Equal(t, 5*time.Hour, delay(linear, 1<<30))
	_, retry := subscriber.NoRetry()(1, errBoom)
	require.False(t, retry)
}
