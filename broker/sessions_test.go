package broker_test

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/test/testenv"
	"github.com/postern-outbox/postern/test/testqueue"
)

// withSetting gives every session of a pool a setting, as a role or a database may.
func withSetting(name, value string) func(*pgxpool.Config) {
	return func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams[name] = value }
}

func TestAdministrationIsRightWhateverTheSessionsFormats(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ database, setting, value, text string }{
		{"UTF8", "client_encoding", "LATIN1", "Zoë東京"},
		{"UTF8", "client_encoding", "SJIS", "Zoë東京"},
		{"LATIN1", "client_encoding", "LATIN1", "Zoë"},
		{"SQL_ASCII", "client_encoding", "SQL_ASCII", "Zoë東京"},
		{"UTF8", "datestyle", "German", "Zoë東京"},
		{"UTF8", "bytea_output", "escape", "Zoë東京"},
	} {
		t.Run(c.database+" with "+c.value, func(t *testing.T) {
			t.Parallel()
			url, ctx := testenv.EncodedDatabase(t, c.database), t.Context()
			utf8 := testqueue.On(t, testenv.Connect(t, url, withSetting("client_encoding", "UTF8")))
			pool := testenv.Connect(t, url, withSetting(c.setting, c.value), func(c *pgxpool.Config) { c.MaxConns = 1 })
			o := testqueue.Open(t, pool, utf8.Schema)
			utf8.Publish(c.text, c.text, c.text)
			utf8.Reject(c.text, c.text)

			require.NoError(t, o.Pause(ctx, c.text))
			status, err := o.Status(ctx)
			require.NoError(t, err)
			require.Equal(t, []broker.QueueStatus{{Queue: c.text, Paused: true, Dead: broker.Count{N: 1}}}, status.Queues)
			require.NoError(t, o.Resume(ctx, c.text))

			binding := broker.Binding{From: c.text, To: "copy", Subject: c.text}
			require.NoError(t, o.Bind(ctx, binding))
			require.NoError(t, utf8.Unbind(ctx, binding))

			filter, read := broker.DeadFilter{Queue: c.text, IDs: []string{c.text}, ErrorContains: c.text}, []string{}
			for d, err := range o.ReadDead(ctx, filter) {
				require.NoError(t, err)
				read = append(read, d.Queue, d.ID, d.Key, d.Error, string(d.Payload))
			}
			require.Equal(t, []string{c.text, c.text, c.text, c.text, "payload of " + c.text}, read)
			redriven, err := o.Redrive(ctx, filter)
			require.NoError(t, err)
			require.EqualValues(t, 1, redriven)
			purged, err := o.Purge(ctx, c.text)
			require.NoError(t, err)
			require.EqualValues(t, 1, purged)

			var value string
			require.NoError(t, pool.QueryRow(ctx, "SHOW "+c.setting).Scan(&value))
			require.Contains(t, value, c.value, "the application's session keeps its setting")
			if c.database == "LATIN1" {
				require.ErrorContains(t, o.Pause(ctx, "東京"), "use a UTF8 database")
			}
		})
	}
}

func TestAgesAreNotRoundedByTheSession(t *testing.T) {
	t.Parallel()
	o := testqueue.On(t, testenv.Connect(t, testenv.URL(t), withSetting("extra_float_digits", "-15")))
	o.Publish("orders", "", "a")
	o.Age("orders", 1400*time.Hour)
	require.Equal(t, 1400*time.Hour, o.Queue("orders").OldestAge.Truncate(time.Hour))
}

// A SQL_ASCII database stores whatever bytes its other clients send.
func TestOneRowThatIsNotUTF8HidesNoOthers(t *testing.T) {
	t.Parallel()
	o := testqueue.On(t, testenv.Connect(t, testenv.EncodedDatabase(t, "SQL_ASCII")))
	o.Publish("orders", "", "a", "b")
	o.Reject("orders", "no")
	o.Exec(`UPDATE @schema@.dead_letters SET error = E'Zo\xeb' WHERE id = 'a'`)
	require.Equal(t, []string{"a", "b"}, deadIDs(t, o, broker.DeadFilter{}))
}

// hurried returns o as a role with a statement timeout sees it.
func hurried(t *testing.T, o *testqueue.Outbox) *testqueue.Outbox {
	return testqueue.Open(t, testenv.Connect(t, testenv.URL(t), withSetting("statement_timeout", "100ms")), o.Schema)
}

func TestAdministrationGoesOnInSmallerStepsAfterATimeout(t *testing.T) {
	t.Parallel()
	o, ctx := testqueue.New(t), t.Context()
	const messages = 300
	o.Fill("orders", messages, 0)
	o.Reject("orders", "no")
	// Searching all these errors, or deleting all these rows, takes far longer than the timeout.
	o.Exec(`UPDATE @schema@.dead_letters SET error = repeat('É', 100000) || 'end'`)
	o.Exec(`CREATE FUNCTION @schema@.dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.001); RETURN OLD; END'`)
	for _, table := range []string{"messages", "dead_letters"} {
		o.Exec(`CREATE TRIGGER dawdle BEFORE DELETE ON @schema@.` + table + ` FOR EACH ROW EXECUTE FUNCTION @schema@.dawdle()`)
	}
	o = hurried(t, o)

	require.Len(t, deadIDs(t, o, broker.DeadFilter{ErrorContains: "END"}), messages)
	redriven, err := o.Redrive(ctx, broker.DeadFilter{Queue: "orders"})
	require.NoError(t, err)
	require.EqualValues(t, messages, redriven)
	purged, err := o.Purge(ctx, "orders")
	require.NoError(t, err)
	require.EqualValues(t, messages, purged)
}

func TestStatusReadsLessAfterATimeout(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Exec(`SELECT @schema@._publish(array_agg('q' || n % 1000), array_agg(n::text), array_agg(''::bytea), NULL, NULL, NULL, NULL, NULL, NULL, 'auto')
		FROM generate_series(1, 90000) n`)
	status, err := hurried(t, o).Status(t.Context())
	require.NoError(t, err)
	require.Len(t, status.Queues, 1000)
	require.Equal(t, broker.Count{N: 90}, status.Queues[999].Ready)
}

func TestAdministrationOutwaitsAClaimThatOutlastsTheTimeout(t *testing.T) {
	t.Parallel()
	o, ctx := testqueue.New(t), t.Context()
	claim, err := o.Pool.Begin(ctx)
	require.NoError(t, err)
	defer claim.Rollback(ctx)
	_, err = claim.Exec(ctx, o.SQL(`SELECT @schema@._lock_queue('orders')`))
	require.NoError(t, err)

	operator, paused := hurried(t, o), make(chan error, 1)
	go func() { paused <- operator.Pause(ctx, "orders") }()
	require.Eventually(t, func() bool { return operator.Pool.Stat().AcquireCount() > 2 }, testqueue.Patience, 10*time.Millisecond)
	require.NoError(t, claim.Commit(ctx))
	require.NoError(t, <-paused)
	require.True(t, o.Queue("orders").Paused)
}
