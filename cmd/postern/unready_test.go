package main

import (
	"context"
	"net/url"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
	"github.com/postern-outbox/postern/test/testqueue"
)

// asSubscriber returns an outbox, and the URL of a role named after its schema that has a subscriber's grants.
func asSubscriber(t *testing.T) (owner *testqueue.Outbox, roleURL string) {
	owner = testqueue.On(t, testenv.Connect(t, testenv.Database(t)))
	for _, sql := range []string{
		`CREATE ROLE @schema@ LOGIN PASSWORD 'test'`,
		`GRANT USAGE ON SCHEMA @schema@ TO @schema@`,
		`GRANT SELECT ON @schema@.postern_migrations, @schema@.schema_compatibility, @schema@.paused_queues TO @schema@`,
		`GRANT SELECT, UPDATE, DELETE ON @schema@.messages TO @schema@`,
		`GRANT SELECT, INSERT, UPDATE, DELETE ON @schema@.leases, @schema@.waiting_keys TO @schema@`,
		`GRANT SELECT, INSERT ON @schema@.dead_letters TO @schema@`,
	} {
		owner.Exec(sql)
	}
	u, err := url.Parse(owner.Pool.Config().ConnString())
	require.NoError(t, err)
	u.User = url.UserPassword(owner.Schema, "test")
	return owner, u.String()
}

func relayTo(t *testing.T, mode string) []string {
	return []string{"relay", "--from", "q", "--to", "file://" + filepath.ToSlash(t.TempDir()) + "/out.jsonl", mode}
}

func TestCommandsNameASequenceThatIsBehind(t *testing.T) {
	t.Parallel()
	o, roleURL := asSubscriber(t)
	o.Exec(`SELECT setval('@schema@.message_order', 100)`)
	o.Publish("q", "k", "old")
	o.Exec(`ALTER SEQUENCE @schema@.message_order RESTART`)
	as := func(databaseURL string, args ...string) commandResult {
		return postern(t, "", append(args, "--database-url", databaseURL, "--schema", o.Schema)...)
	}
	for _, args := range [][]string{relayTo(t, "--check"), relayTo(t, "--drain"), {"doctor"}, {"migrate", "status"}} {
		got := as(roleURL, args...)
		assert.Equal(t, 1, got.code, args)
		assert.Contains(t, got.stdout+got.stderr, "sequence message_order", args)
	}
	require.Equal(t, exitOK, as(roleURL, "status").code, "looking is harmless")
	require.Contains(t, as(roleURL, "migrate", "up").stderr, "connect as its owner")
	require.Contains(t, as(o.Pool.Config().ConnString(), "migrate", "up").stdout, "Mended")
	require.Equal(t, exitOK, as(roleURL, "migrate", "up").code, "with nothing to mend it needs no owner")
	require.Equal(t, exitOK, as(roleURL, relayTo(t, "--drain")...).code)
}

func TestCommandsNameRowSecurityThatHidesRows(t *testing.T) {
	t.Parallel()
	o, roleURL := asSubscriber(t)
	o.Publish("q", "", "hidden")
	o.Exec(`ALTER TABLE @schema@.messages ENABLE ROW LEVEL SECURITY`)
	for _, args := range [][]string{relayTo(t, "--check"), relayTo(t, "--drain"), {"status"}, {"doctor"}, {"migrate", "status"}} {
		got := postern(t, "", append(args, "--database-url", roleURL, "--schema", o.Schema)...)
		assert.Equal(t, 1, got.code, args)
		assert.Contains(t, got.stdout+got.stderr, "row security", args)
	}
}

func TestASubscriberRunsOnlyUnderPoliciesThatShowItsWholeQueue(t *testing.T) {
	t.Parallel()
	o, roleURL := asSubscriber(t)
	role := testqueue.Open(t, testenv.Connect(t, roleURL), o.Schema)
	drain := func() error {
		return role.Subscribe(t.Context(), subscriber.Config{Queue: "q", Drain: true, Handler: func(context.Context, *subscriber.Message) error { return nil }})
	}
	o.Exec(`ALTER TABLE @schema@.messages ENABLE ROW LEVEL SECURITY`)
	for _, c := range []struct {
		first, second string
		works         bool
	}{
		{`USING (true)`, `USING (false)`, true},
		{`TO @schema@ USING (queue = 'q')`, `USING (key = 'k')`, true},
		{`USING (current_user = @name@)`, `AS RESTRICTIVE USING (queue <> 'secret')`, true},
		{`USING (queue <> 'q')`, `TO pg_monitor USING (true)`, false},
		{`USING (key = 'k')`, `USING (queue = current_setting('app.tenant'))`, false},
		{`FOR SELECT USING (true)`, `FOR UPDATE USING (true)`, false},
		{`USING (true)`, `AS RESTRICTIVE USING (id <> 'x')`, false},
	} {
		o.Exec(`CREATE POLICY first ON @schema@.messages ` + c.first)
		o.Exec(`CREATE POLICY second ON @schema@.messages ` + c.second)
		o.Publish("q", "", "x")
		if err := drain(); c.works {
			require.NoError(t, err, c)
			require.Empty(t, o.ReceiveIDs("q"), c)
		} else {
			require.ErrorContains(t, err, "row security of table messages", c)
		}
		o.Exec(`DROP POLICY first ON @schema@.messages`)
		o.Exec(`DROP POLICY second ON @schema@.messages`)
	}

	o.Exec(`ALTER TABLE @schema@.messages DISABLE ROW LEVEL SECURITY`)
	for _, table := range []string{"leases", "paused_queues", "postern_migrations"} {
		o.Exec(`ALTER TABLE @schema@.` + table + ` ENABLE ROW LEVEL SECURITY`)
		require.ErrorContains(t, drain(), "row security of table "+table)
		o.Exec(`ALTER TABLE @schema@.` + table + ` DISABLE ROW LEVEL SECURITY`)
	}
}

func TestRowSecurityThatIsSwitchedOnStopsARunningSubscriber(t *testing.T) {
	t.Parallel()
	o, roleURL := asSubscriber(t)
	role := testqueue.Open(t, testenv.Connect(t, roleURL), o.Schema)
	o.Publish("q", "", "first")
	ctx, cancel := context.WithTimeout(t.Context(), testqueue.Patience)
	defer cancel()
	err := role.Subscribe(ctx, subscriber.Config{Queue: "q", PollInterval: 50 * time.Millisecond, Handler: func(ctx context.Context, _ *subscriber.Message) error {
		_, err := o.Pool.Exec(ctx, o.SQL(`ALTER TABLE @schema@.messages ENABLE ROW LEVEL SECURITY`))
		return err
	}})
	require.ErrorContains(t, err, "row security of table messages")
}
