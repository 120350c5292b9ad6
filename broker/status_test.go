package broker_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testqueue"
)

// fillEveryState leaves "orders" paused, with 1 dead, 2 retrying, 3 blocked, 4 leased and 5 scheduled messages.
func fillEveryState(t *testing.T, o *testqueue.Outbox) {
	o.Publish("orders", "", "dead")
	o.Reject("orders", "no")
	o.Publish("orders", "", "retrying")
	o.Publish("orders", "k", "head", "b1", "b2", "b3")
	stop := o.Start(subscriber.Config{Queue: "orders", Handler: func(context.Context, *subscriber.Message) error {
		return subscriber.RetryAfter(time.Hour, errors.New("later"))
	}})
	o.Await("orders", func(q broker.QueueStatus) bool { return q.Retrying.N == 2 && q.Blocked.N == 3 })
	stop()
	o.Fill("orders", 4, 0)
	holdMessages(t, o, "orders", 4)
	o.Fill("orders", 5, time.Hour)
}

func TestStatusCountsEachStateExactly(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	fillEveryState(t, o)
	began := time.Now()
	o.Fill("orders", 6, 0)
	o.Publish("Dead only", "", "x")
	o.Reject("Dead only", "no")
	require.NoError(t, o.Pause(t.Context(), "paused only"))

	status, err := o.Status(t.Context())
	require.NoError(t, err)
	require.Len(t, status.Queues, 3)
	orders := status.Queues[1]
	age := orders.OldestReadyAge
	require.Greater(t, orders.OldestAge, orders.FailingFor)
	require.Greater(t, orders.FailingFor, age)
	require.Positive(t, age)
	require.Contains(t, []string{"retrying", "head"}, orders.LastFailedID)
	require.Less(t, age, time.Since(began), "older messages that are not ready must not count")
	require.Equal(t, broker.Status{Queues: []broker.QueueStatus{
		{Queue: "Dead only", Dead: broker.Count{N: 1}},
		{
			Queue: "orders", Paused: true, OldestReadyAge: age, Dead: broker.Count{N: 1}, Retrying: broker.Count{N: 2},
			OldestAge: orders.OldestAge, FailingFor: orders.FailingFor, LastError: "later", SinceLastError: orders.SinceLastError,
			LastFailedID: orders.LastFailedID,
			Blocked:      broker.Count{N: 3}, Leased: broker.Count{N: 4}, Scheduled: broker.Count{N: 5}, Ready: broker.Count{N: 6},
		},
		{Queue: "paused only", Paused: true},
	}}, status)
}

func TestStatusAgeSurvivesARelease(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Publish("orders", "", "stuck")
	published := time.Now()
	tried, try := context.WithCancel(t.Context())
	defer try()
	stop := o.Start(subscriber.Config{Queue: "orders", Handler: func(context.Context, *subscriber.Message) error {
		try()
		return subscriber.Pause(0, errors.New("the sink is down"))
	}})
	<-tried.Done()
	stop()
	atLeast := time.Since(published)
	require.Greater(t, o.Queue("orders").OldestAge, atLeast)
}

func TestStatusShowsFailuresThatSpendNoAttempt(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Publish("orders", "", "loose")
	o.Publish("orders", "k", "head")
	o.Postpone("orders", "503", time.Hour)
	o.Age("orders", time.Hour)
	o.Postpone("orders", "500", time.Hour, "head")

	require.Equal(t, broker.QueueStatus{Queue: "orders", Retrying: broker.Count{N: 2}}, o.Counts("orders"))
	q := o.Queue("orders")
	require.Equal(t, "500", q.LastError)
	require.Less(t, q.SinceLastError, time.Hour)
	require.Greater(t, q.FailingFor, time.Hour)
	require.Greater(t, q.OldestAge, q.FailingFor)
	require.Zero(t, q.OldestReadyAge)

	o.Postpone("orders", "500", 0, "loose")
	require.Greater(t, o.Queue("orders").OldestReadyAge, time.Hour, "a failure makes no message young")
}

func TestStatusAgeCountsLeasedMessagesButNoTimers(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Fill("orders", 1, time.Hour)
	o.Fill("orders", 1, time.Microsecond)
	o.Age("orders", 48*time.Hour)
	o.Fill("orders", 1, 0)
	o.Age("orders", time.Hour)
	holdMessages(t, o, "orders", 2)
	require.Equal(t, time.Hour, o.Queue("orders").OldestAge.Truncate(time.Hour))
	o.Fill("orders", 12_000, 0)
	require.Equal(t, time.Hour, o.Queue("orders").OldestAge.Truncate(time.Hour), "in a queue that is sampled")
}

func TestStatusFindsAFailureDeepInABacklog(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		key           string
		timers, retry time.Duration
	}{
		"among ready messages":     {"", 0, time.Hour},
		"due again":                {"", 0, 0},
		"with a key":               {"k", 0, time.Hour},
		"with a key and due again": {"k", 0, 0},
		"before the timers":        {"", 2 * time.Hour, time.Hour},
		"after the timers":         {"", time.Hour, 2 * time.Hour},
		"after due timers":         {"", time.Microsecond, 0},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			o := testqueue.New(t)
			o.Fill("orders", 13_000, c.timers)
			o.Publish("orders", c.key, "failed")
			o.Fill("orders", 30_000, c.timers)
			o.Postpone("orders", "500", c.retry, "failed")
			q := o.Queue("orders")
			require.Equal(t, "500", q.LastError)
			require.Positive(t, q.FailingFor)
		})
	}
}

func TestStatusEstimatesOnlyWhatIsTooLargeToCount(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	fillEveryState(t, o)
	// Bursts of two queues, then a gap as a long quiet spell would leave, then more.
	for range 40 {
		o.Fill("orders", 700, 0)
		o.Fill("timers", 500, time.Hour)
	}
	o.Exec(`SELECT setval('@schema@.message_order', 1000000000)`)
	o.Fill("orders", 12_000, 0)
	o.Fill("timers", 3, 0)

	orders, timers := o.Queue("orders"), o.Queue("timers")
	assert.True(t, orders.Ready.Estimate)
	assert.InEpsilon(t, 40_000, orders.Ready.N, 0.15)
	assert.Equal(t, []broker.Count{{N: 1}, {N: 2}, {N: 3}, {N: 4}, {N: 5}},
		[]broker.Count{orders.Dead, orders.Retrying, orders.Blocked, orders.Leased, orders.Scheduled})
	assert.True(t, timers.Scheduled.Estimate)
	assert.InEpsilon(t, 20_000, timers.Scheduled.N, 0.15)
	assert.Equal(t, "~3", timers.Ready.String(), "ready messages behind many timers")
	assert.Positive(t, timers.OldestReadyAge)
}

func TestStatusEstimatesDeadLetters(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Fill("orders", 15_000, 0)
	o.Reject("orders", "no")
	dead := o.Queue("orders").Dead
	require.True(t, dead.Estimate)
	require.InEpsilon(t, 15_000, dead.N, 0.05)
}

func TestStatusStopsAtAThousandQueues(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Exec(`SELECT @schema@.publish('q' || to_char(n, 'FM0000'), '') FROM generate_series(1, 1100) n`)
	status, err := o.Status(t.Context())
	require.NoError(t, err)
	require.True(t, status.Truncated)
	require.Len(t, status.Queues, 1000)
	require.Equal(t, "q1000", status.Queues[999].Queue)
	require.Equal(t, broker.Count{N: 1}, status.Queues[999].Ready)
}
