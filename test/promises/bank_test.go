package promises_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

// With these in its environment, the test binary is a subscriber.
const tellerURL, tellerSchema = "POSTERN_TEST_TELLER_URL", "POSTERN_TEST_TELLER_SCHEMA"

type transfer struct{ N, From, To, Amount int }

// Every other transfer is ordered by its payer.
var transfers = outbox.JSONQueue[transfer]{Name: "transfers", Key: func(t transfer) string {
	if t.N%2 == 0 {
		return ""
	}
	return strconv.Itoa(t.From)
}}

// runTeller prints a line at each step of a transfer, so that it can be killed at any of them.
func runTeller(url, schema string) error {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // ends with the parent, however that ends
		stop()
	}()
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return err
	}
	defer pool.Close()
	b, err := broker.New(pool, broker.Config{Schema: schema, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return err
	}
	publisher, err := outbox.New(outbox.Config{Schema: schema})
	if err != nil {
		return err
	}
	return b.Subscribe(ctx, subscriber.Config{
		Queue: transfers.Name, Workers: 4, Lease: 500 * time.Millisecond, LeaseSize: 20, PollInterval: 50 * time.Millisecond,
		MaxAttempts: 1000, Retry: subscriber.Constant(10 * time.Millisecond),
		Handler: subscriber.JSON(func(ctx context.Context, m subscriber.Decoded[transfer]) error {
			defer fmt.Println("ended")
			return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
				t := m.Value
				changes := map[int]int{t.From: -t.Amount, t.To: t.Amount}
				for _, account := range []int{min(t.From, t.To), max(t.From, t.To)} {
					if _, err := tx.Exec(ctx, `UPDATE `+schema+`.accounts SET balance = balance + $1 WHERE id = $2`, changes[account], account); err != nil {
						return err
					}
					fmt.Println("booked")
				}
				if _, err := publisher.Publish(ctx, tx, outbox.Message{Queue: "receipts", ID: strconv.Itoa(t.N), Key: m.Key}); err != nil {
					return err
				}
				defer fmt.Println("acknowledged")
				return m.AckTx(ctx, tx)
			})
		}),
	})
}

// runAndKill starts a teller, kills it after so many steps or when ctx ends, and
// reports whether it was at work.
func runAndKill(ctx context.Context, url, schema string, steps int) (killedAtWork bool, err error) {
	cmd := exec.CommandContext(ctx, os.Args[0])
	cmd.Env, cmd.Stderr = append(os.Environ(), tellerURL+"="+url, tellerSchema+"="+schema), os.Stderr
	if _, err := cmd.StdinPipe(); err != nil {
		return false, err
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return false, err
	}
	if err := cmd.Start(); err != nil {
		return false, err
	}
	for lines := bufio.NewScanner(stdout); steps > 0 && lines.Scan(); {
		steps--
	}
	_ = cmd.Process.Kill() // it may be dead already
	if err := cmd.Wait(); steps > 0 {
		return false, fmt.Errorf("the teller stopped by itself: %v", err)
	}
	return true, nil
}

func TestBalancesStayExactWhileSubscribersAreKilled(t *testing.T) {
	t.Parallel()
	const accounts, count, tellers = 20, 1000, 3
	pool, url := testenv.Pool(t), testenv.URL(t)
	schema := testenv.Schema(t, pool)
	_, err := pool.Exec(t.Context(), fmt.Sprintf(`
		CREATE TABLE %[1]s.accounts (id int PRIMARY KEY, balance bigint NOT NULL);
		INSERT INTO %[1]s.accounts SELECT generate_series(0, %d), 0`, schema, accounts-1))
	require.NoError(t, err)

	var (
		random       = rand.New(rand.NewPCG(1, 1))
		all          []transfer
		wantBalances = make([]int, accounts)
		wantReceipts = map[string][]int{}
	)
	for n := range count {
		from := random.IntN(accounts)
		tr := transfer{N: n, From: from, To: (from + 1 + random.IntN(accounts-1)) % accounts, Amount: 1 + random.IntN(1_000_000)}
		all = append(all, tr)
		wantBalances[tr.From] -= tr.Amount
		wantBalances[tr.To] += tr.Amount
		wantReceipts[transfers.Key(tr)] = append(wantReceipts[transfers.Key(tr)], n)
	}
	publisher, err := outbox.New(outbox.Config{Schema: schema})
	require.NoError(t, err)
	_, err = transfers.Publish(t.Context(), publisher, pool, all...)
	require.NoError(t, err)

	var (
		ctx, stop = context.WithCancel(t.Context())
		running   sync.WaitGroup
		kills     [tellers]int
	)
	defer running.Wait()
	defer stop()
	for i := range tellers {
		random := rand.New(rand.NewPCG(2, uint64(i)))
		running.Go(func() {
			for ctx.Err() == nil {
				killed, err := runAndKill(ctx, url, schema, 20+random.IntN(300))
				if killed {
					kills[i]++
				} else if ctx.Err() == nil {
					t.Error(err)
					return
				}
			}
		})
	}
	require.Eventually(t, func() bool {
		var left bool
		err := pool.QueryRow(ctx, `SELECT EXISTS (SELECT FROM `+schema+`.messages WHERE queue = 'transfers')`).Scan(&left)
		return err == nil && !left
	}, 3*patience, 50*time.Millisecond, "transfers are left in the queue")
	stop()
	running.Wait()
	t.Logf("kills per teller: %v", kills)
	require.GreaterOrEqual(t, kills[0]+kills[1]+kills[2], 8)

	var balances []int
	require.NoError(t, pool.QueryRow(t.Context(), `SELECT array_agg(balance ORDER BY id) FROM `+schema+`.accounts`).Scan(&balances))
	require.Equal(t, wantBalances, balances)

	var receipts map[string][]int
	require.NoError(t, pool.QueryRow(t.Context(), `
		SELECT jsonb_object_agg(key, ids) FROM (
			SELECT coalesce(key, '') AS key, array_agg(id::int ORDER BY CASE WHEN key IS NULL THEN id::int ELSE seq END) AS ids
			FROM `+schema+`.messages GROUP BY 1) r`).Scan(&receipts))
	require.Equal(t, wantReceipts, receipts, "each transfer has one receipt, and a payer's are in order")
}
