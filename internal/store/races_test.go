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
	_, err = claiming.Exec(ctx, f.name.Render(`SELECT @schema@._lease_batch('q', NULL, 1, 60000000, 1, 1, 1, '{}', '{}', '{}', '')`))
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

func TestLeaseThatGaveAMessageBackCannotAcknowledgeIt(t *testing.T) {
	f := newFixture(t, testenv.Pool(t))
	f.exec(publishPlain)
	for range 2 {
		require.Len(t, f.claim(Request{Count: 1}).Rows, 1)
		f.giveBack(f.token, Retry, 0, 1)
	}
	_, err := f.pool.Exec(t.Context(), f.queue.AckInTransaction(), []byte("q"), 1, 1)
	require.True(t, IsLeaseLost(err), "the first lease still exists, but not with this message: %v", err)
}

func TestReturnForSeveralLeasesIsOneStatement(t *testing.T) {
	f := newFixture(t, statementCounting(t))
	f.exec(`SELECT @schema@.publish('q', '') FROM generate_series(1, 3)`)
	f.claim(Request{Count: 2})
	f.claim(Request{Count: 1})
	f.exec(`SELECT pg_stat_statements_reset()`)
	results, err := f.queue.Return(t.Context(), []Return{
		{Token: 1, Seqs: []int64{1, 2}, Fates: []Fate{Dead, Postpone}, Delays: []time.Duration{0, time.Hour}, Errors: []string{"a", "b"}},
		{Token: 2, Seqs: []int64{3}, Fates: []Fate{Release}, Delays: []time.Duration{0}, Errors: []string{""}},
		{Token: 3, Seqs: []int64{4}, Fates: []Fate{Release}, Delays: []time.Duration{0}, Errors: []string{""}},
	})
	require.NoError(t, err)
	require.Equal(t, []Returned{{Moved: []int64{1, 2}, Locked: []int64{}}, {Moved: []int64{3}, Locked: []int64{}}, {LeaseGone: true}}, results)
	require.Equal(t, 1, f.count(`SELECT sum(calls) FROM pg_stat_statements WHERE toplevel AND strpos(query, '_return') > 0`))
	require.Equal(t, 1, f.count(`SELECT count(*) FROM @schema@.messages WHERE (attempts, failures, last_error) = (0, 1, 'b')`))
	require.Equal(t, 1, f.count(`SELECT count(*) FROM @schema@.messages WHERE failures IS NULL AND last_error IS NULL`))
}
