package broker_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/migrations"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
	"github.com/postern-outbox/postern/test/testqueue"
)

func TestPauseStopsOneQueueUntilResume(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	require.NoError(t, o.Pause(t.Context(), "orders"))
	require.NoError(t, o.Pause(t.Context(), "orders"))
	o.Publish("orders", "", "held")
	delivered := make(chan string, 2)
	for _, queue := range []string{"orders", "mail"} {
		// With no poll to fall back on, only the wake-up can end the pause.
		o.Start(subscriber.Config{Queue: queue, PollInterval: time.Hour, Handler: func(_ context.Context, m *subscriber.Message) error {
			delivered <- m.ID
			return nil
		}})
	}
	o.Publish("mail", "", "free")
	require.Equal(t, "free", <-delivered)
	o.Await("mail", func(q broker.QueueStatus) bool { return q == broker.QueueStatus{Queue: "mail"} })
	orders := o.Queue("orders")
	require.True(t, orders.Paused)
	require.EqualValues(t, 1, orders.Ready.N)

	require.NoError(t, o.Resume(t.Context(), "orders"))
	o.Await("orders", func(q broker.QueueStatus) bool { return q == broker.QueueStatus{Queue: "orders"} })
	require.Equal(t, "held", <-delivered)
	require.NoError(t, o.Resume(t.Context(), "orders"))
}

// holdMessages leases what the queue has, and keeps it until release is called.
func holdMessages(t *testing.T, o *testqueue.Outbox, queue string, n int64) (release func()) {
	released, release := context.WithCancel(t.Context())
	o.Start(subscriber.Config{Queue: queue, LeaseSize: int(n), Handler: func(context.Context, *subscriber.Message) error {
		<-released.Done()
		return nil
	}})
	o.Await(queue, func(q broker.QueueStatus) bool { return q.Leased.N == n })
	require.NoError(t, o.Pause(t.Context(), queue))
	return release
}

func TestPurgeLeavesLeasesDeadLettersAndOtherQueues(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Publish("orders", "", "dead")
	o.Reject("orders", "no")
	o.Publish("orders", "", "leased")
	holdMessages(t, o, "orders", 1)
	o.Fill("orders", 2500, 0)
	o.Fill("orders", 10, time.Hour)
	o.Publish("mail", "", "other")

	purged, err := o.Purge(t.Context(), "orders")
	require.NoError(t, err)
	require.EqualValues(t, 2510, purged)
	require.Equal(t, broker.QueueStatus{Queue: "orders", Paused: true, Leased: broker.Count{N: 1}, Dead: broker.Count{N: 1}}, o.Counts("orders"))
	require.Equal(t, []string{"other"}, o.ReceiveIDs("mail"))
}

func TestPurgeTakesTheMessagesOfAnExpiredLease(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Publish("orders", "", "a")
	o.Publish("orders", "k", "b")
	o.Exec(`INSERT INTO @schema@.leases (token, expires_at, last_seq, has_parked, queue, seqs)
		SELECT 1, now() - interval '1 second', max(seq), false, 'orders', array_agg(seq) FROM @schema@.messages`)
	require.EqualValues(t, 2, o.Queue("orders").Ready.N)

	purged, err := o.Purge(t.Context(), "orders")
	require.NoError(t, err)
	require.EqualValues(t, 2, purged)
	o.Publish("orders", "k", "c")
	require.Equal(t, []string{"c"}, o.ReceiveIDs("orders"))
}

func TestAdministrationRefusesBadQueueNames(t *testing.T) {
	t.Parallel()
	o, ctx := testqueue.New(t), t.Context()
	for _, queue := range []string{"", "a\x00b", "\xff", "a\nb", strings.Repeat("q", 256)} {
		assert.ErrorIs(t, o.Pause(ctx, queue), outbox.ErrInvalid)
		assert.ErrorIs(t, o.Resume(ctx, queue), outbox.ErrInvalid)
		assert.ErrorIs(t, o.Bind(ctx, broker.Binding{From: "orders", To: queue}), outbox.ErrInvalid)
		_, err := o.Purge(ctx, queue)
		assert.ErrorIs(t, err, outbox.ErrInvalid)
		_, err = o.Status(ctx, queue)
		assert.ErrorIs(t, err, outbox.ErrInvalid)
	}
}

func TestAdministrationAsksForTheMigration(t *testing.T) {
	t.Parallel()
	o := testqueue.Open(t, testenv.Pool(t), testenv.Name())
	_, err := o.Status(t.Context())
	require.ErrorIs(t, err, migrations.ErrNotMigrated)
	_, err = o.Purge(t.Context(), "orders")
	require.ErrorIs(t, err, migrations.ErrNotMigrated)
}

func TestAdministrationWorksBehindAPoolerInEveryQueryMode(t *testing.T) {
	t.Parallel()
	server := testenv.Server(t, pgserver.Config{NoFsync: true, Settings: map[string]string{"default_transaction_isolation": "serializable"}})
	pooler := testenv.PgBouncer(t, server)
	direct, ctx := testqueue.On(t, testenv.Connect(t, server.URL())), t.Context()
	const queue = `it's "odd", {@schema@} \`
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeCacheStatement, pgx.QueryExecModeCacheStatement, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol} {
		pool := testenv.Connect(t, pooler.URL(), func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode })
		o := testqueue.Open(t, pool, direct.Schema)
		direct.Publish(queue, "", "a", "b")
		direct.Reject(queue, "no")

		require.NoError(t, o.Pause(ctx, queue))
		require.NoError(t, o.Resume(ctx, queue))
		require.NoError(t, o.Bind(ctx, broker.Binding{From: queue, To: "copy"}))
		require.NoError(t, o.Unbind(ctx, broker.Binding{From: queue, To: "copy"}))
		require.Equal(t, []string{"a", "b"}, deadIDs(t, o, broker.DeadFilter{Queue: queue}))
		redriven, err := o.Redrive(ctx, broker.DeadFilter{IDs: []string{"a", "b"}})
		require.NoError(t, err)
		require.EqualValues(t, 2, redriven)
		require.EqualValues(t, 2, o.Queue(queue).Ready.N)
		purged, err := o.Purge(ctx, queue)
		require.NoError(t, err)
		require.EqualValues(t, 2, purged)

		var setting string
		require.NoError(t, pool.QueryRow(ctx, "SHOW enable_seqscan", pgx.QueryExecModeExec).Scan(&setting))
		require.Equal(t, "on", setting)
	}
}
