package store

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/test/testenv"
)

// begin returns a transaction that has run sql, and ends with the test at the latest.
func (p *fixture) begin(sql string) pgx.Tx {
	p.t.Helper()
	tx, err := p.pool.Begin(p.t.Context())
	require.NoError(p.t, err)
	p.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	_, err = tx.Exec(p.t.Context(), p.name.Render(sql))
	require.NoError(p.t, err)
	return tx
}

// restart puts a new subscriber in place of the fixture's.
func (p *fixture) restart() {
	queue, err := p.queue.db.Open("q")
	require.NoError(p.t, err)
	p.t.Cleanup(func() { queue.Close(context.Background()) })
	p.queue, p.ended = queue, nil
}

// deliver leases and acknowledges until nothing more is found, and returns the ids in order.
func (p *fixture) deliver() (ids []string) {
	p.t.Helper()
	for more := true; more; {
		claimed := p.claim(Request{Count: 2000, Ended: p.ended})
		var seqs []int64
		for _, row := range claimed.Rows {
			seqs, ids = append(seqs, row.Seq), append(ids, row.ID)
		}
		if more, p.ended = claimed.More || seqs != nil, nil; seqs != nil {
			deleted, err := p.queue.Ack(p.t.Context(), seqs, slices.Repeat([]int64{p.token}, len(seqs)), true)
			require.NoError(p.t, err)
			require.Len(p.t, deleted, len(seqs))
			p.ended = []int64{p.token}
		}
	}
	return ids
}

func (p *fixture) giveBack(token int64, fate Fate, delay time.Duration, seq int64) {
	p.t.Helper()
	results, err := p.queue.Return(p.t.Context(), []Return{
		{Token: token, Seqs: []int64{seq}, Fates: []Fate{fate}, Delays: []time.Duration{delay}, Errors: []string{"e"}},
	})
	require.NoError(p.t, err)
	require.Equal(p.t, []int64{seq}, results[0].Moved)
}

func (p *fixture) count(sql string) (n int) {
	p.t.Helper()
	require.NoError(p.t, p.pool.QueryRow(p.t.Context(), p.name.Render(sql)).Scan(&n))
	return n
}

// Transactions get an id, publish and commit, in any interleaving with claims, polls,
// restarts of the subscriber and jumps of the sequence. Whatever has committed is found.
func TestCursorNeverPassesALateCommit(t *testing.T) {
	t.Parallel()
	for seed := range uint64(4) {
		f, random := newFixture(t, testenv.Pool(t)), rand.New(rand.NewPCG(seed, 0))
		type transaction struct {
			pgx.Tx
			ids []string
		}
		var open []*transaction
		var committed []string
		for step := range 250 {
			i := random.IntN(max(len(open), 1))
			switch choice := random.IntN(12); {
			case len(open) == 0 || choice < 2 && len(open) < 6:
				open = append(open, &transaction{Tx: f.begin(`SELECT pg_current_xact_id()`)})
			case choice < 4:
				_, err := open[i].Exec(t.Context(), f.name.Render(fmt.Sprintf(`SELECT @schema@.publish('q', '', id => '%d')`, step)))
				require.NoError(t, err)
				open[i].ids = append(open[i].ids, strconv.Itoa(step))
			case choice < 6:
				require.NoError(t, open[i].Commit(t.Context()))
				committed, open = append(committed, open[i].ids...), slices.Delete(open, i, i+1)
			case choice == 6: // Far enough for the cursor to be stored, and for bystanders to be excused.
				f.exec(`SELECT nextval((quote_ident(@name@) || '.message_order')::regclass) FROM generate_series(1, 2500)`)
			case choice == 7:
				f.restart()
			case choice < 10:
				glance, err := f.queue.Poll(t.Context())
				require.NoError(t, err)
				require.True(t, glance.Work || len(committed) == 0, "seed %d, step %d", seed, step)
			default:
				require.ElementsMatch(t, committed, f.deliver(), "seed %d, step %d", seed, step)
				committed = nil
			}
		}
		for _, tx := range open {
			require.NoError(t, tx.Rollback(t.Context()))
		}
		require.Equal(t, 1, f.count(`SELECT count(*) FROM @schema@.cursors`), "seed %d never stored its cursor", seed)
	}
}

func TestCursorStartsOverWhenSeqsMayRepeat(t *testing.T) {
	t.Parallel()
	server := testenv.Server(t, pgserver.Config{NoFsync: true})
	for name, reset := range map[string]func(*fixture){
		"truncation": func(f *fixture) {
			f.exec(`TRUNCATE @schema@.messages, @schema@.leases, @schema@.waiting_keys RESTART IDENTITY`)
		},
		"clock step": func(f *fixture) {
			f.exec(`DELETE FROM @schema@.cursors; SELECT setval((quote_ident(@name@) || '.message_order')::regclass, 1, false)`)
			f.setCursor("read_at", "'3000-01-01'")
		},
		"crash": func(f *fixture) {
			require.NoError(t, server.Crash(t.Context()))
			require.NoError(t, server.Start(t.Context()))
			f.pool.Reset()
			f.exec(`SELECT setval((quote_ident(@name@) || '.message_order')::regclass, 1, false)`)
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, testenv.Connect(t, server.URL()))
			f.fill(2500, "")
			require.Len(t, f.deliver(), 2500)
			reset(f)
			f.fill(3000, "")
			glance, err := f.queue.Poll(t.Context())
			require.NoError(t, err)
			require.True(t, glance.Work)
			require.Len(t, f.deliver(), 3000)
		})
	}
}

func TestLeasesDoNotOutliveATruncation(t *testing.T) {
	t.Parallel()
	f := newFixture(t, testenv.Pool(t))
	f.fill(2, "key = 'k'")
	require.Len(t, f.claim(Request{Count: 2}).Rows, 2)
	stale := f.token
	f.giveBack(stale, Retry, time.Hour, 2)
	f.exec(`TRUNCATE @schema@.messages RESTART IDENTITY`)
	f.fill(3, "key = 'k'")

	deleted, err := f.queue.Ack(t.Context(), []int64{1}, []int64{stale}, true)
	require.NoError(t, err)
	require.Empty(t, deleted, "the seq belongs to another message")
	require.Equal(t, []string{"1", "2", "3"}, f.deliver())
}

func TestClaimTakesOnlyTheSourceAskedFor(t *testing.T) {
	t.Parallel()
	f := asleep(t, testenv.Pool(t))
	f.exec(publishKeyed)
	f.exec(publishPlain)
	f.claim(Request{Count: 2})
	f.giveBack(f.token, Postpone, 0, 1)
	f.giveBack(f.token, Postpone, 0, 2)
	f.exec(publishPlain)
	next := func(only Source) Row {
		rows := f.claim(Request{Count: 1, Only: only}).Rows
		require.Len(t, rows, 1)
		return rows[0]
	}
	first := next(ReturnedMessages)
	require.EqualValues(t, 1, first.Seq, "the key has been due for longer")
	require.Equal(t, 1, first.Failures)
	require.Zero(t, first.Attempts)
	require.Positive(t, first.SinceFailure)
	require.EqualValues(t, 3, next(NewMessages).Seq)
	require.Empty(t, f.claim(Request{Count: 1, Only: NewMessages}).Rows)
	require.EqualValues(t, 2, next(ReturnedMessages).Seq)
}
