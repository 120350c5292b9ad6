package broker_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/test/testenv"
	"github.com/postern-outbox/postern/test/testqueue"
)

func TestAdministrationFailsWhereRowSecurityHidesRows(t *testing.T) {
	t.Parallel()
	url, ctx := testenv.Database(t), t.Context()
	owner := testqueue.On(t, testenv.Connect(t, url))
	owner.Publish("orders", "", "a")
	owner.Exec(`CREATE ROLE @schema@`)
	owner.Exec(`GRANT USAGE ON SCHEMA @schema@ TO @schema@`)
	owner.Exec(`GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA @schema@ TO @schema@`)
	o := testqueue.Open(t, testenv.Connect(t, url, withSetting("role", owner.Schema)), owner.Schema)
	errorOf := func(_ any, err error) error { return err }
	listDead := func() error {
		for _, err := range o.ListDead(ctx, broker.DeadFilter{}) {
			return err
		}
		return nil
	}

	for _, table := range []string{"messages", "dead_letters", "paused_queues"} {
		owner.Exec(`ALTER TABLE @schema@.` + table + ` ENABLE ROW LEVEL SECURITY`)
		for call, err := range map[string]error{
			"Status":          errorOf(o.Status(ctx)),
			"Status of queue": errorOf(o.Status(ctx, "orders")),
			"ListDead":        listDead(),
			"CountDead":       errorOf(o.CountDead(ctx, broker.DeadFilter{Queue: "orders"})),
			"Redrive":         errorOf(o.Redrive(ctx, broker.DeadFilter{})),
			"AddDead":         errorOf(o.AddDead(ctx, "orders", "a")),
			"Purge":           errorOf(o.Purge(ctx, "orders")),
			"Resume":          o.Resume(ctx, "orders"),
		} {
			assert.ErrorContains(t, err, "row security of table "+table, call)
		}
		owner.Exec(`ALTER TABLE @schema@.` + table + ` DISABLE ROW LEVEL SECURITY`)
	}
	owner.Exec(`ALTER TABLE @schema@.bindings ENABLE ROW LEVEL SECURITY`)
	assert.ErrorContains(t, errorOf(o.Bindings(ctx)), "row security of table bindings")
	assert.ErrorContains(t, o.Unbind(ctx, broker.Binding{From: "orders", To: "audit"}), "row security of table bindings")

	// A policy that shows a whole queue is enough for that queue.
	owner.Exec(`ALTER TABLE @schema@.messages ENABLE ROW LEVEL SECURITY`)
	owner.Exec(`CREATE POLICY tenant ON @schema@.messages USING (queue = 'orders')`)
	require.EqualValues(t, 1, o.Queue("orders").Ready.N)
	require.ErrorContains(t, errorOf(o.Status(ctx, "orders", "other")), "row security of table messages")
}
