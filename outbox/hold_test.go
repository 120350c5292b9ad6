package outbox_test

import (
	"context"
	"fmt"
	"net/url"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

var waiting = outbox.Message{Queue: "q", ID: "waiting", DedupKey: "d"}

// oneByOne delivers a queue's ids in the order in which a single worker starts them.
func (f *fixture) oneByOne(queue string) <-chan string {
	started := make(chan string, 100)
	f.subscribe(subscriber.Config{Queue: queue, Workers: 1, PollInterval: time.Second, Handler: func(_ context.Context, m *subscriber.Message) error {
		started <- m.ID
		return nil
	}})
	return started
}

// requireHeldBack shows that a later message passes, and that the waiting one stays untouched.
func (f *fixture) requireHeldBack(queue string, started <-chan string) {
	f.t.Helper()
	later := f.publish(f.pool, outbox.Message{Queue: queue})[0].ID
	require.Equal(f.t, later, receive(f.t, started))
	f.await(`SELECT count(*) = 1 AND bool_and(NOT taken) FROM `+f.schema+`.messages WHERE queue = $1`, queue)
}

func TestADuplicateHoldsTheWaitingMessageBackUntilItsTransactionEnds(t *testing.T) {
	t.Parallel()
	bothWays(t, outbox.Config{}, func(t *testing.T, f *fixture) {
		f.send(f.pool, waiting)
		first := f.begin()
		require.True(t, f.send(first, waiting).Duplicate)
		started := f.oneByOne("q")
		f.requireHeldBack("q", started)

		second := f.begin()
		_, err := second.Exec(t.Context(), `SET TRANSACTION ISOLATION LEVEL REPEATABLE READ`)
		require.NoError(t, err)
		require.True(t, f.send(second, waiting).Duplicate)
		f.requireHeldBack("q", started)
		require.True(t, f.send(second, waiting).Duplicate, "waiting changes nothing under an old snapshot")

		require.NoError(t, first.Commit(t.Context()))
		f.requireHeldBack("q", started)
		require.NoError(t, second.Rollback(t.Context()))
		require.Equal(t, "waiting", receive(t, started))
	})
}

func TestADuplicateHoldsBackEveryCopy(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	_, err := f.pool.Exec(t.Context(), `INSERT INTO `+f.schema+`.bindings (source, target) VALUES ('q', 'copy')`)
	require.NoError(t, err)
	f.publish(f.pool, waiting)

	tx := f.begin()
	require.True(t, f.publish(tx, waiting)[0].Duplicate)
	started := f.oneByOne("copy")
	f.requireHeldBack("copy", started)
	require.NoError(t, tx.Commit(t.Context()))
	require.Equal(t, "waiting", receive(t, started))
}

func TestDuplicatesThatAlwaysOverlapDoNotHoldAMessageForEver(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	f.publish(f.pool, waiting)
	early := f.begin()
	f.publish(early, waiting)
	started := f.oneByOne("q")
	f.requireHeldBack("q", started)

	_, err := f.pool.Exec(t.Context(), `UPDATE `+f.schema+`.messages SET held_since = held_since - interval '15 seconds'`)
	require.NoError(t, err)
	require.True(t, f.publish(f.begin(), waiting)[0].Duplicate)
	f.requireHeldBack("q", started)
	require.NoError(t, early.Commit(t.Context()))
	require.Equal(t, "waiting", receive(t, started))
}

func (f *fixture) exec(tx pgx.Tx, sql string) {
	f.t.Helper()
	_, err := tx.Exec(f.t.Context(), fmt.Sprintf(sql, f.schema))
	require.NoError(f.t, err)
}

func TestWhoeverLosesToAClaimKeepsNoLock(t *testing.T) {
	t.Parallel()
	for _, sql := range []string{`SELECT %s.publish('q', '', dedup_key => 'd')`, `SELECT %s.cancel('q', 'd')`} {
		f := newFixture(t, outbox.Config{})
		f.publish(f.pool, waiting)
		claim, loser := f.begin(), f.begin()
		f.exec(claim, `SELECT FROM %s.messages FOR UPDATE`)
		done := make(chan error, 1)
		go func() {
			_, err := loser.Exec(t.Context(), fmt.Sprintf(sql, f.schema))
			done <- err
		}()
		f.await(`SELECT cardinality(pg_blocking_pids($1)) > 0`, loser.Conn().PgConn().PID())
		f.exec(claim, `UPDATE %s.messages SET taken = true`)
		require.NoError(t, claim.Commit(t.Context()))
		require.NoError(t, receive(t, done))
		f.exec(f.begin(), `SELECT FROM %s.messages FOR UPDATE NOWAIT`)
	}
}

func TestAMessageThatVanishesBeforeItIsHeldIsReplaced(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	f.publish(f.pool, waiting)
	// The batch meets the waiting message, and then stops at a key that is not committed.
	blocker := f.begin()
	f.publish(blocker, outbox.Message{Queue: "q", ID: "blocker", DedupKey: "z"})
	var receipts []outbox.Receipt
	done := make(chan error, 1)
	go func() {
		var err error
		receipts, err = f.Publish(t.Context(), f.pool,
			outbox.Message{Queue: "q", ID: "new", Key: "k", DedupKey: "d"}, outbox.Message{Queue: "q", ID: "twin", DedupKey: "d"},
			outbox.Message{Queue: "q", ID: "next", Key: "k"}, outbox.Message{Queue: "q", ID: "late", DedupKey: "z"})
		done <- err
	}()
	f.await(`SELECT count(*) > 0 FROM pg_stat_activity WHERE $1 = ANY (pg_blocking_pids(pid))`, blocker.Conn().PgConn().PID())
	require.Equal(t, outbox.Cancelled, f.cancel(f.pool, "q", "d"))
	require.NoError(t, blocker.Commit(t.Context()))
	require.NoError(t, receive(t, done))
	require.Equal(t, []outbox.Receipt{{ID: "new"}, {ID: "twin", Duplicate: true}, {ID: "next"}, {ID: "late", Duplicate: true}}, receipts)
	require.Equal(t, []string{"blocker", "new", "next"}, f.storedIDs()["q"])
}

// asRole returns a transaction of a new role with these grants, in which %[1]s is the schema and the role.
func (f *fixture) asRole(grants string) pgx.Tx {
	f.t.Helper()
	_, err := f.pool.Exec(f.t.Context(), fmt.Sprintf(`CREATE ROLE %[1]s LOGIN PASSWORD 'test'; GRANT USAGE ON SCHEMA %[1]s TO %[1]s;`+grants, f.schema))
	require.NoError(f.t, err)
	u, err := url.Parse(testenv.URL(f.t))
	require.NoError(f.t, err)
	u.User = url.UserPassword(f.schema, "test")
	return (&fixture{t: f.t, pool: testenv.Connect(f.t, u.String())}).begin()
}

func TestManyCancelsAndDuplicatesMakeNoSubtransactions(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	var msgs []outbox.Message
	for i := range 130 {
		msgs = append(msgs, outbox.Message{Queue: "q", DedupKey: fmt.Sprint(i)})
	}
	f.publish(f.pool, msgs...)
	f.publish(f.pool, msgs...) // leaves the trace of a lock on every row

	tx := f.asRole(`GRANT SELECT ON %[1]s.bindings TO %[1]s; GRANT USAGE ON SEQUENCE %[1]s.message_order TO %[1]s;
		GRANT INSERT, DELETE, SELECT (seq, queue, dedup_key, taken) ON %[1]s.messages TO %[1]s`)
	for i := range 65 {
		require.Equal(t, outbox.Cancelled, f.cancel(tx, "q", msgs[i].DedupKey))
		require.True(t, f.publish(tx, msgs[65+i])[0].Duplicate)
	}
	var xid string
	require.NoError(t, tx.QueryRow(t.Context(), `SELECT xid(pg_current_xact_id())::text`).Scan(&xid))
	var changedBy []string
	require.NoError(t, f.pool.QueryRow(t.Context(), `SELECT array_agg(DISTINCT xmax::text) FROM `+f.schema+`.messages`).Scan(&changedBy))
	require.Equal(t, []string{xid}, changedBy)
}

func TestARoleThatCannotPublishOrCancelLocksNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	f.publish(f.pool, waiting)
	tx := f.asRole(``)
	f.exec(tx, `SELECT %s._lock_for_cancel('{q}', 'd'); SAVEPOINT s`)
	_, err := tx.Exec(t.Context(), `SELECT `+f.schema+`._hold_back('{q}', '{d}')`)
	require.ErrorContains(t, err, "currval")
	f.exec(f.begin(), `SELECT FROM %s.messages FOR UPDATE NOWAIT`)
}

func TestThousandsOfHeldMessagesHoldUpNeitherTheRestNorAShutdown(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	msgs := make([]outbox.Message, 5000)
	for i := range msgs {
		msgs[i] = outbox.Message{Queue: "q", DedupKey: fmt.Sprint(i), Payload: make([]byte, 1000)}
	}
	f.publish(f.pool, msgs...)
	f.publish(f.begin(), msgs...)
	f.publish(f.pool, outbox.Message{Queue: "q", ID: "free"})

	ctx, stop := context.WithTimeout(t.Context(), patience)
	defer stop()
	var started []string
	require.NoError(t, f.broker().Subscribe(ctx, subscriber.Config{Queue: "q", Workers: 1, FlushSize: 100, MaxBytes: 1 << 20, ShutdownTimeout: patience,
		Handler: func(_ context.Context, m *subscriber.Message) error {
			started = append(started, m.ID)
			stop()
			return nil
		}}))
	require.Equal(t, []string{"free"}, started)
}
