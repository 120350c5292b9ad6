package broker_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testqueue"
)

func deadIDs(t *testing.T, o *testqueue.Outbox, filter broker.DeadFilter) (ids []string) {
	t.Helper()
	for letter, err := range o.ListDead(t.Context(), filter) {
		require.NoError(t, err)
		ids = append(ids, letter.ID)
	}
	return ids
}

func TestDeadFilters(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Publish("orders", "", "old", "both")
	o.Reject("orders", "Timeout at 100%")
	o.Publish("mail", "", "both", "m")
	o.Reject("mail", "refused")
	o.Exec(`UPDATE @schema@.dead_letters SET died_at = now() - interval '2 days' WHERE id = 'old'`)

	for _, c := range []struct {
		filter broker.DeadFilter
		want   []string
	}{
		{broker.DeadFilter{}, []string{"both", "m", "old", "both"}},
		{broker.DeadFilter{Queue: "orders"}, []string{"old", "both"}},
		{broker.DeadFilter{Queue: "none"}, nil},
		{broker.DeadFilter{IDs: []string{"both", "old"}}, []string{"both", "old", "both"}},
		{broker.DeadFilter{IDs: []string{"both", "old"}, Queue: "mail"}, []string{"both"}},
		{broker.DeadFilter{IDs: []string{}}, nil},
		{broker.DeadFilter{OlderThan: 24 * time.Hour}, []string{"old"}},
		{broker.DeadFilter{NewerThan: 24 * time.Hour, Queue: "orders"}, []string{"both"}},
		{broker.DeadFilter{ErrorContains: "timeOUT"}, []string{"old", "both"}},
		{broker.DeadFilter{ErrorContains: "%"}, []string{"old", "both"}},
	} {
		assert.Equal(t, c.want, deadIDs(t, o, c.filter), "%+v", c.filter)
		count, err := o.CountDead(t.Context(), c.filter)
		require.NoError(t, err)
		assert.EqualValues(t, len(c.want), count, "%+v", c.filter)
	}
	for _, filter := range []broker.DeadFilter{
		{OlderThan: -1}, {NewerThan: -1}, {Queue: "\x00"}, {IDs: []string{"\xff"}}, {ErrorContains: "\x00"},
		{After: "nonsense"}, {Queue: "orders", After: "1.mail"}, {IDs: make([]string, 10_001)},
	} {
		_, err := o.PruneDead(t.Context(), filter)
		assert.ErrorIs(t, err, outbox.ErrInvalid)
	}
	require.Len(t, deadIDs(t, o, broker.DeadFilter{}), 4)
}

func TestADeadLetterIsReadAndRedrivenUnchanged(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	payload := []byte{0, 0xff, '\n'}
	o.Exec(`SELECT @schema@.publish('orders', $1::bytea, id => 'a', key => 'k', subject => 's', headers => '{"h": "v"}')`, payload)
	o.Reject("orders", "no such customer")
	require.NoError(t, o.Bind(t.Context(), broker.Binding{From: "orders", To: "copy", Move: true}))

	var got broker.DeadLetter
	for letter, err := range o.ReadDead(t.Context(), broker.DeadFilter{}) {
		require.NoError(t, err)
		got = letter
	}
	require.False(t, got.DiedAt.Before(got.PublishedAt))
	require.Equal(t, broker.DeadLetter{
		ID: "a", Queue: "orders", Subject: "s", Key: "k", Headers: map[string]string{"h": "v"}, Payload: payload, PayloadBytes: 3,
		Error: "no such customer", Attempts: 1, PublishedAt: got.PublishedAt, DiedAt: got.DiedAt, Cursor: got.Cursor,
	}, got)

	_, err := o.Redrive(t.Context(), broker.DeadFilter{})
	require.NoError(t, err)
	messages := o.Receive("orders")
	require.Len(t, messages, 1)
	m := messages[0]
	require.Equal(t, []any{"a", "k", "s", got.Headers, payload, 1}, []any{m.ID, m.Key, m.Subject, m.Headers, m.Payload, m.Attempt})
	require.Empty(t, deadIDs(t, o, broker.DeadFilter{}))
}

func TestDeadLettersAcrossManyBatches(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Fill("a", 2100, 0)
	o.Reject("a", "common")
	o.Publish("a", "", "needle")
	o.Reject("a", "rare")
	o.Fill("b", 1200, 0)
	o.Reject("b", "common")

	all := deadIDs(t, o, broker.DeadFilter{})
	require.Len(t, all, 3301)
	require.Equal(t, all, deadIDs(t, o, broker.DeadFilter{IDs: all}))
	require.Equal(t, []string{"needle"}, deadIDs(t, o, broker.DeadFilter{ErrorContains: "rare"}))
	for letter, err := range o.ListDead(t.Context(), broker.DeadFilter{}) {
		require.NoError(t, err)
		require.Nil(t, letter.Payload)
		if letter.ID == all[1500] {
			require.Equal(t, all[1501:], deadIDs(t, o, broker.DeadFilter{After: letter.Cursor}))
			break
		}
	}

	pruned, err := o.PruneDead(t.Context(), broker.DeadFilter{Queue: "b"})
	require.NoError(t, err)
	require.EqualValues(t, 1200, pruned)
	require.Empty(t, o.Receive("b"))
	redriven, err := o.Redrive(t.Context(), broker.DeadFilter{ErrorContains: "common"})
	require.NoError(t, err)
	require.EqualValues(t, 2100, redriven)
	require.Equal(t, all[:2100], o.ReceiveIDs("a"))
}

func TestRedriveEndsThoughItsMessagesDieAgain(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Fill("orders", 6000, 0)
	o.Start(subscriber.Config{Queue: "orders", Handler: func(context.Context, *subscriber.Message) error {
		return subscriber.Reject(errors.New("still broken"))
	}})
	o.Await("orders", func(q broker.QueueStatus) bool { return q.Dead.N == 6000 })
	redriven, err := o.Redrive(t.Context(), broker.DeadFilter{})
	require.NoError(t, err)
	require.EqualValues(t, 6000, redriven)
}

func TestRedriveAndPruneFreeAHeldKey(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		free func(*broker.Broker, context.Context, broker.DeadFilter) (int64, error)
		want []string
	}{
		"redrive": {(*broker.Broker).Redrive, []string{"head", "second", "third"}},
		"prune":   {(*broker.Broker).PruneDead, []string{"second", "third"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			o := testqueue.New(t)
			o.Publish("orders", "k", "head", "second", "third")
			o.Drain(subscriber.Config{Queue: "orders", HoldKeys: true, Handler: func(context.Context, *subscriber.Message) error {
				return subscriber.Reject(errors.New("no"))
			}})
			require.Equal(t, broker.QueueStatus{Queue: "orders", Blocked: broker.Count{N: 2}, Dead: broker.Count{N: 1}}, o.Counts("orders"))
			_, err := c.free(o.Broker, t.Context(), broker.DeadFilter{IDs: []string{"head"}})
			require.NoError(t, err)
			require.Equal(t, c.want, o.ReceiveIDs("orders"))
		})
	}
}
