package broker_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testqueue"
)

func addDead(t *testing.T, o *testqueue.Outbox, id string) (others int) {
	t.Helper()
	others, err := o.AddDead(t.Context(), "orders", id)
	require.NoError(t, err)
	return others
}

func TestAddDeadFreesAKeyForARunningSubscriber(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Publish("orders", "k", "head", "blocked", "next")
	delivered := make(chan string, 3)
	// With no poll to fall back on, only the wake-up can free the key.
	o.Start(subscriber.Config{Queue: "orders", HoldKeys: true, PollInterval: time.Hour, Handler: func(_ context.Context, m *subscriber.Message) error {
		if m.ID == "head" {
			return subscriber.RetryAfter(time.Hour, errors.New("no such account"))
		}
		delivered <- m.ID
		return nil
	}})
	o.Await("orders", func(q broker.QueueStatus) bool { return q.Retrying.N == 1 && q.Blocked.N == 2 })

	addDead(t, o, "blocked")
	one := broker.Count{N: 1}
	require.Equal(t, broker.QueueStatus{Queue: "orders", Retrying: one, Blocked: one, Dead: one}, o.Counts("orders"), "the head keeps its backoff")
	addDead(t, o, "head")
	require.Equal(t, "next", <-delivered)

	var letters []broker.DeadLetter
	for letter, err := range o.ReadDead(t.Context(), broker.DeadFilter{}) {
		require.NoError(t, err)
		letters = append(letters, broker.DeadLetter{Key: letter.Key, Payload: letter.Payload, Error: letter.Error, Attempts: letter.Attempts, HoldsKey: letter.HoldsKey})
	}
	require.Equal(t, []broker.DeadLetter{
		{Key: "k", Payload: []byte("payload of head"), Error: "set aside by hand, after: no such account", Attempts: 1},
		{Key: "k", Payload: []byte("payload of blocked"), Error: "set aside by hand"},
	}, letters)
}

func TestAddDeadLeavesAHeldKeyHeld(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Publish("orders", "k", "holder", "a", "b")
	o.Drain(subscriber.Config{Queue: "orders", HoldKeys: true, Handler: func(context.Context, *subscriber.Message) error {
		return subscriber.Reject(errors.New("no"))
	}})
	addDead(t, o, "a")
	require.Empty(t, o.ReceiveIDs("orders"))
	_, err := o.Redrive(t.Context(), broker.DeadFilter{})
	require.NoError(t, err)
	require.Equal(t, []string{"holder", "b", "a"}, o.ReceiveIDs("orders"))
}

func TestAddDeadTakesOneOfSeveralAnywhereInABacklog(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Publish("mail", "", "twin")
	o.Exec(`SELECT @schema@.publish('orders', 'scheduled', id => 'twin', delay => '1 hour')`)
	o.Fill("orders", 25_000, 0)
	o.Publish("orders", "", "failed")
	o.Postpone("orders", "500", time.Hour, "failed")
	o.Exec(`UPDATE @schema@.messages SET id = 'twin' WHERE id = 'failed'`)
	o.Fill("orders", 25_000, 0)
	o.Publish("orders", "", "twin")
	o = hurried(t, o)

	require.Equal(t, 2, addDead(t, o, "twin"))
	require.Equal(t, []string{"twin"}, deadIDs(t, o, broker.DeadFilter{ErrorContains: "500"}))
	require.Equal(t, 1, addDead(t, o, "twin"))
	require.Zero(t, o.Queue("orders").Scheduled.N)
	require.Equal(t, 0, addDead(t, o, "twin"))
	_, err := o.AddDead(t.Context(), "orders", "twin")
	require.ErrorIs(t, err, broker.ErrNoMessage)
	require.EqualValues(t, 1, o.Queue("mail").Ready.N)
	for _, id := range []string{"", "\x00", "\xff"} {
		_, err := o.AddDead(t.Context(), "orders", id)
		require.ErrorIs(t, err, outbox.ErrInvalid)
	}
}

func TestAddDeadWaitsForALeaseButNeverBreaksIt(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Publish("orders", "k", "a")
	o.Exec(`INSERT INTO @schema@.leases (token, expires_at, last_seq, has_parked, queue, seqs)
		SELECT 1, now() + interval '1 hour', seq, false, queue, ARRAY[seq] FROM @schema@.messages`)
	_, err := o.AddDead(t.Context(), "orders", "a")
	require.ErrorIs(t, err, broker.ErrLeased)
	require.EqualValues(t, 1, o.Queue("orders").Leased.N)

	// Its holder has died, and there is no subscriber to end the lease.
	o.Exec(`UPDATE @schema@.leases SET expires_at = now() + interval '300 milliseconds'`)
	addDead(t, o, "a")
	require.Equal(t, broker.QueueStatus{Queue: "orders", Dead: broker.Count{N: 1}}, o.Counts("orders"))
}
