package inbox_test

import (
	"context"
	"database/sql"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber/inbox"
	"github.com/postern-outbox/postern/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func setUp(t *testing.T) (in *inbox.Inbox, pool *pgxpool.Pool, schema string) {
	pool = testenv.Connect(t, testenv.URL(t), func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec })
	schema = testenv.Schema(t, pool)
	in, err := inbox.New(inbox.Config{Schema: schema})
	require.NoError(t, err)
	return in, pool, schema
}

func TestARepeatWaitsForTheFirstAndSeesOnlyACommit(t *testing.T) {
	t.Parallel()
	in, pool, schema := setUp(t)
	ctx := t.Context()
	for _, end := range []string{"COMMIT", "ROLLBACK"} {
		first, err := pool.Begin(ctx)
		require.NoError(t, err)
		defer first.Rollback(ctx)
		for _, consumer := range []string{"billing", "shipping"} {
			seen, err := in.Record(ctx, first, consumer, end)
			require.NoError(t, err)
			require.False(t, seen)
		}

		repeat := make(chan bool, 1)
		go func() {
			seen, err := in.Record(ctx, pool, "billing", end)
			assert.NoError(t, err)
			repeat <- seen
		}()
		require.Eventually(t, func() (waits bool) {
			return pool.QueryRow(ctx, `SELECT true FROM pg_stat_activity WHERE wait_event = 'transactionid' AND strpos(query, $1) > 0`, schema).Scan(&waits) == nil
		}, time.Minute, 5*time.Millisecond)
		_, err = first.Exec(ctx, end)
		require.NoError(t, err)
		require.Equal(t, end == "COMMIT", <-repeat)
	}
}

func TestARepeatIsSeenInAnotherClientEncoding(t *testing.T) {
	t.Parallel()
	in, pool, _ := setUp(t)
	latin1 := testenv.Connect(t, testenv.URL(t), func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["client_encoding"] = "LATIN1" })
	for i, session := range []*pgxpool.Pool{pool, latin1} {
		seen, err := in.Record(t.Context(), session, "Zoë", "東京")
		require.NoError(t, err)
		require.Equal(t, i > 0, seen)
	}
}

func TestBadInputLeavesTheTransactionUsable(t *testing.T) {
	t.Parallel()
	in, pool, _ := setUp(t)
	ctx := t.Context()
	require.NoError(t, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		for _, bad := range []string{"", "\x00", "\xff", strings.Repeat("x", 1025)} {
			_, err := in.Record(ctx, tx, bad, "id")
			require.ErrorIs(t, err, outbox.ErrInvalid)
			_, err = in.Record(ctx, tx, "consumer", bad)
			require.ErrorIs(t, err, outbox.ErrInvalid)
		}
		_, err := in.Prune(ctx, tx, 0)
		require.ErrorIs(t, err, outbox.ErrInvalid)
		return nil
	}))

	_, err := in.Record(ctx, nil, "consumer", "id")
	require.ErrorIs(t, err, outbox.ErrInvalid)
	_, err = in.PruneSQL(ctx, nil, time.Hour)
	require.ErrorIs(t, err, outbox.ErrInvalid)

	absent, err := inbox.New(inbox.Config{Schema: "absent"})
	require.NoError(t, err)
	_, err = absent.Record(ctx, pool, "consumer", "id")
	require.ErrorContains(t, err, "run postern migrate up")
}

// countingPool counts statements.
type countingPool struct {
	*pgxpool.Pool
	statements int
}

func (p *countingPool) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	p.statements++
	return p.Pool.QueryRow(ctx, sql, args...)
}

func TestPruneForgetsOldRecordsInBatches(t *testing.T) {
	t.Parallel()
	in, pool, schema := setUp(t)
	ctx := t.Context()
	// Batches end in the middle of a run of equal times.
	_, err := pool.Exec(ctx, `INSERT INTO `+schema+`.inbox (consumer, message_id, seen_at)
		SELECT 'c', n, now() - (n / 3000) * interval '1 hour' FROM generate_series(0, 14999) n`)
	require.NoError(t, err)

	counted := &countingPool{Pool: pool}
	pruned, err := in.Prune(ctx, counted, 30*time.Minute)
	require.NoError(t, err)
	require.EqualValues(t, 12_000, pruned)
	require.Equal(t, 1+3, counted.statements)

	db, err := sql.Open("postgres", testenv.URL(t))
	require.NoError(t, err)
	defer db.Close()
	for id, want := range map[string]bool{"2999": true, "3000": false} {
		seen, err := in.RecordSQL(ctx, db, "c", id)
		require.NoError(t, err)
		require.Equal(t, want, seen)
	}
	pruned, err = in.PruneSQL(ctx, db, time.Microsecond)
	require.NoError(t, err)
	require.EqualValues(t, 3001, pruned)
}
