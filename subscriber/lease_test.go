package subscriber_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"os"
	"os/exec"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

// untilRenewedFor waits until the leases reach this far past the oldest message.
func (r *rig) untilRenewedFor(d time.Duration) {
	r.t.Helper()
	r.until(fmt.Sprintf(`SELECT (SELECT max(expires_at) FROM @schema@.leases) > max(created_at) + interval '%d ms' FROM @schema@.messages`, d.Milliseconds()))
}

func TestLongHandlerKeepsItsLeaseFromAShorterOne(t *testing.T) {
	r := newRig(t)
	const lease = 3 * time.Second
	r.publish("", numbered("m", 5)...)
	slow := newBlocker()
	s := r.start(subscriber.Config{Handler: slow.handle, Workers: 1, LeaseSize: 5, Lease: lease})
	receive(t, slow.started)
	var stolen journal
	r.start(subscriber.Config{Handler: stolen.handle, Lease: 100 * time.Millisecond, PollInterval: 20 * time.Millisecond})
	r.untilRenewedFor(4 * lease)
	close(slow.opened)
	require.Equal(t, numbered("m", 5), s.await(subscriber.Succeeded, 5))
	require.Len(t, slow.started, 4)
	require.Empty(t, stolen.list())
}

func TestLostLeaseCancelsTheHandler(t *testing.T) {
	r := newRig(t)
	r.publish("", "a")
	held := newBlocker()
	s := r.start(subscriber.Config{Handler: held.handle, Lease: 3 * time.Second, ShutdownTimeout: time.Second})
	receive(t, held.started)
	r.exec(`DELETE FROM @schema@.leases`)
	result := receive(t, s.results)
	require.Equal(t, subscriber.Lost, result.Outcome)
	require.ErrorIs(t, result.Err, subscriber.ErrLeaseLost)
}

func TestSubscriberThatLostItsLeaseChangesNothing(t *testing.T) {
	for name, act := range map[string]func(*rig, *subscriber.Message) error{
		"succeed": func(*rig, *subscriber.Message) error { return nil },
		"fail":    func(*rig, *subscriber.Message) error { return errBoom },
		"reject":  func(*rig, *subscriber.Message) error { return subscriber.Reject(errBoom) },
		"ack in a transaction": func(r *rig, m *subscriber.Message) error {
			var ackErr error
			commitErr := pgx.BeginFunc(r.t.Context(), r.pool, func(tx pgx.Tx) error {
				ackErr = m.AckTx(r.t.Context(), tx)
				return nil // even a handler that overlooks the error cannot commit
			})
			if !errors.Is(ackErr, subscriber.ErrLeaseLost) || commitErr == nil {
				r.t.Errorf("ack: %v, commit: %v", ackErr, commitErr)
			}
			return commitErr
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.publish("k", "a")
			frozen, heir := newBlocker(), newBlocker()
			old := r.start(subscriber.Config{Lease: never, PollInterval: never, Drain: true, Handler: func(ctx context.Context, m *subscriber.Message) error {
				_ = frozen.handle(ctx, m)
				return act(r, m)
			}})
			receive(t, frozen.started)
			r.exec(`UPDATE @schema@.leases SET expires_at = now()`)
			current := r.start(subscriber.Config{Handler: heir.handle})
			receive(t, heir.started)

			const state = `SELECT m::text FROM @schema@.messages m`
			before := scalar[string](r, state)
			close(frozen.opened)
			require.Equal(t, subscriber.Lost, receive(t, old.results).Outcome)
			require.Equal(t, before, scalar[string](r, state))
			close(heir.opened)
			require.Equal(t, subscriber.Succeeded, receive(t, current.results).Outcome)
		})
	}
}

func TestFrozenTransactionHoldsUpOnlyItsOwnKey(t *testing.T) {
	r := newRig(t)
	r.publish("k", "frozen", "behind")
	r.publish("", "neighbour")
	frozen := newBlocker()
	r.start(subscriber.Config{Workers: 1, LeaseSize: 3, Lease: never, PollInterval: never, Drain: true, Handler: func(ctx context.Context, m *subscriber.Message) error {
		return pgx.BeginFunc(ctx, r.pool, func(tx pgx.Tx) error { return errors.Join(m.AckTx(ctx, tx), frozen.handle(ctx, m)) })
	}})
	receive(t, frozen.started)
	r.exec(`UPDATE @schema@.leases SET expires_at = now()`)
	heir := r.start(subscriber.Config{Handler: succeed, PollInterval: 20 * time.Millisecond})
	require.Equal(t, []string{"neighbour"}, heir.await(subscriber.Succeeded, 1))
	require.Equal(t, 2, r.remaining())
	close(frozen.opened)
	r.until(`SELECT NOT EXISTS (SELECT FROM @schema@.messages)`)
}

func TestHandlersCannotStarveTheirOwnLeases(t *testing.T) {
	r := newRig(t)
	const lease = 3 * time.Second
	small := testenv.Connect(t, testenv.URL(t), func(cfg *pgxpool.Config) { cfg.MaxConns = 2 })
	r.publish("", numbered("m", 20)...)
	held := newBlocker()
	var calls atomic.Int64
	s := r.startOn(r.broker(small, ""), subscriber.Config{Workers: 20, Lease: lease, Handler: func(ctx context.Context, m *subscriber.Message) error {
		if m.ID == "light" {
			return nil
		}
		calls.Add(1)
		if m.ID == "m000019" {
			return nil // leaves a worker free
		}
		return small.AcquireFunc(ctx, func(*pgxpool.Conn) error { return held.handle(ctx, m) })
	}})
	receive(t, held.started)
	receive(t, held.started)
	r.untilRenewedFor(2 * lease)
	r.publish("", "light")
	require.ElementsMatch(t, []string{"m000019", "light"}, s.await(subscriber.Succeeded, 2))
	close(held.opened)
	s.await(subscriber.Succeeded, 19)
	require.EqualValues(t, 20, calls.Load())
}

const (
	victimSchemaVar = "POSTERN_TEST_VICTIM_SCHEMA"
	victimURLVar    = "POSTERN_TEST_VICTIM_URL"
	victimDied      = 7
)

// runVictim is a process that drains the queue and dies of one message.
func runVictim(schema string) {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv(victimURLVar))
	if err != nil {
		log.Fatal(err)
	}
	b, err := broker.New(pool, broker.Config{Schema: schema, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		log.Fatal(err)
	}
	handle := func(_ context.Context, m *subscriber.Message) error {
		if m.ID == "poison" {
			os.Exit(victimDied)
		}
		return nil
	}
	cfg := subscriber.Config{Queue: rigQueue, Drain: true, MaxAttempts: 2, LeaseSize: 100, FlushWait: never, Lease: never, Handler: handle}
	if os.Args[1] == "batch" {
		cfg.Handler, cfg.BatchHandler = nil, func(ctx context.Context, batch []*subscriber.Message) (errs []error) {
			for _, m := range batch {
				errs = append(errs, handle(ctx, m))
			}
			return errs
		}
	}
	if err := b.Subscribe(ctx, cfg); err != nil {
		log.Fatal(err)
	}
	os.Exit(0)
}

func TestMessageThatKillsTheProcessAloneDies(t *testing.T) {
	// Two deaths isolate messages, a batch needs one more to be split, and each attempt takes one.
	t.Run("single", func(t *testing.T) { testPoison(t, "single", 4) })
	t.Run("batch", func(t *testing.T) { testPoison(t, "batch", 5) })
}

func testPoison(t *testing.T, handler string, wantDeaths int) {
	r := newRig(t)
	r.publish("", numbered("before", 10)...)
	r.publish("k", "first", "poison", "last")
	r.publish("", numbered("after", 10)...)
	deaths := 0
	for ; deaths < 10; deaths++ {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		victim := exec.CommandContext(ctx, os.Args[0], handler)
		victim.Env = append(os.Environ(), victimSchemaVar+"="+r.schema.String(), victimURLVar+"="+testenv.URL(t))
		output, err := victim.CombinedOutput()
		cancel()
		if err == nil {
			break
		}
		require.Equal(t, victimDied, victim.ProcessState.ExitCode(), "%s", output)
		r.exec(`SELECT @schema@._take_turn('jobs'); UPDATE @schema@.leases SET expires_at = now()`)
	}
	require.Equal(t, wantDeaths, deaths)
	require.Equal(t, []string{"poison: the process died or stalled while it handled this message"},
		scalar[[]string](r, `SELECT array_agg(id || ': ' || error) FROM @schema@.dead_letters`))
	require.Zero(t, r.remaining())
}
