package store

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/test/testenv"
)

func TestRepeatedReturnLeavesAnothersMessageAlone(t *testing.T) {
	f := newFixture(t, testenv.Pool(t))
	f.exec(`SELECT @schema@.publish('q', '')`)
	fail := func(token int64) []int64 {
		results, err := f.queue.Return(t.Context(), []Return{
			{Token: token, Seqs: []int64{1}, Fates: []Fate{Retry}, Delays: []time.Duration{0}, Errors: []string{"e"}},
		})
		require.NoError(t, err)
		return results[0].Moved
	}
	for range 2 {
		f.claim(Request{Count: 1})
		require.Len(t, fail(f.token), 1)
	}
	require.Len(t, f.claim(Request{Count: 1}).Rows, 1)
	require.Empty(t, fail(1))
}

func TestCancelThatLosesToAClaimKeepsNoLock(t *testing.T) {
	f, ctx := newFixture(t, testenv.Pool(t)), t.Context()
	f.exec(`SELECT @schema@.publish('q', '', dedup_key => 'd')`)
	claiming, err := f.pool.Begin(ctx)
	require.NoError(t, err)
	defer func() { _ = claiming.Rollback(context.Background()) }()
	_, err = claiming.Exec(ctx, f.name.Render(`SELECT @schema@._claim('q', NULL, 1, 60000000, 1, 1, 1, '{}', '{}', '{}', false, false)`))
	require.NoError(t, err)

	cancelling, err := f.pool.Begin(ctx)
	require.NoError(t, err)
	defer func() { _ = cancelling.Rollback(context.Background()) }()
	pid, result := cancelling.Conn().PgConn().PID(), make(chan string)
	go func() {
		var answer string
		_ = cancelling.QueryRow(ctx, f.name.Render(`SELECT @schema@.cancel('q', 'd')`)).Scan(&answer)
		result <- answer
	}()
	require.Eventually(t, func() (blocked bool) {
		return f.pool.QueryRow(ctx, `SELECT pg_blocking_pids($1) <> '{}'`, pid).Scan(&blocked) == nil && blocked
	}, time.Minute, 10*time.Millisecond)
	require.NoError(t, claiming.Commit(ctx))
	require.Equal(t, "leased", <-result)
	f.exec(`SELECT FROM @schema@.messages FOR UPDATE NOWAIT`)
}

func TestCursorFromAnotherServerIsNotUsed(t *testing.T) {
	for name, spoil := range map[string]func(*cursor){
		"failover":   func(c *cursor) { c.startedAt = "2000-01-01" },
		"clock step": func(c *cursor) { c.readAt = "3000-01-01" },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, testenv.Pool(t))
			f.claim(Request{Count: 1})
			f.exec(`SELECT @schema@.publish('q', '', key => 'k') FROM generate_series(1, 2)`)
			f.queue.cursor.seq, f.queue.cursor.xmaxSeq, f.queue.cursor.openXids, f.queue.cursor.openSeqs = 2, 2, nil, nil
			spoil(&f.queue.cursor)
			require.Len(t, f.claim(Request{Count: 2}).Rows, 2)
		})
	}
}
