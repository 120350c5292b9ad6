package doctor_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/broker/doctor"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testqueue"
)

func succeed(context.Context, *subscriber.Message) error { return nil }

func TestWhyAQueueWaits(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	for _, queue := range []string{"it's forgotten", "paused", "down", "hung", "behind"} {
		o.Fill(queue, 3000, 0)
	}
	o.Publish("down by key", "k", "a", "b")
	require.NoError(t, o.Pause(t.Context(), "paused"))
	for _, queue := range []string{"down", "down by key"} {
		o.Start(subscriber.Config{Queue: queue, Handler: func(context.Context, *subscriber.Message) error {
			return subscriber.Pause(0, errors.New("connection refused"))
		}})
	}
	o.Start(subscriber.Config{Queue: "hung", Handler: func(context.Context, *subscriber.Message) error {
		<-t.Context().Done()
		return nil
	}})
	o.Start(subscriber.Config{Queue: "behind", Workers: 1, Handler: func(context.Context, *subscriber.Message) error {
		time.Sleep(50 * time.Millisecond)
		return nil
	}})
	o.Await("hung", func(q broker.QueueStatus) bool { return q.Leased.N > 0 })

	got := map[string][]doctor.Finding{}
	for _, f := range examine(t, o, doctor.Config{MaxWait: time.Nanosecond}, "unattended", "paused", "stalled", "slow", "backlog") {
		got[f.Check+" "+f.Queue] = append(got[f.Check+" "+f.Queue], f)
	}
	require.Len(t, got, 6, got)
	forgotten := one(t, got["unattended it's forgotten"], doctor.Problem, "3000 messages", "nobody is draining")
	require.Contains(t, forgotten.Fix, "postern --schema="+o.Schema+` purge 'it'\''s forgotten'`)
	require.Contains(t, one(t, got["paused paused"], doctor.Warning, "3000 messages").Fix, "resume paused")
	one(t, got["stalled down"], doctor.Problem, "destination is down", "connection refused")
	one(t, got["stalled down by key"], doctor.Problem, "destination is down", "connection refused")
	one(t, got["slow hung"], doctor.Warning, "finished none")
	one(t, got["backlog behind"], doctor.Warning, "fallen behind")

	require.Empty(t, examine(t, o, doctor.Config{MaxWait: time.Hour}, "unattended", "stalled", "slow", "backlog"))
}

func TestFailuresAreQuoted(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Publish("orders", "", "dead-1", "dead-2")
	o.Reject("orders", "unknown currency")
	o.Publish("orders", "", "loose")
	o.Publish("orders", "customer-7", "head", "behind")
	o.Start(subscriber.Config{Queue: "orders", Handler: func(_ context.Context, m *subscriber.Message) error {
		return subscriber.RetryAfter(time.Hour, errors.New("\x1b[2Jfailed "+m.ID))
	}})
	o.Await("orders", func(q broker.QueueStatus) bool { return q.Retrying.N == 2 })

	one(t, examine(t, o, doctor.Config{}, "dead-letters"), doctor.Warning, "2 dead letters", `2 × "unknown currency"`)
	one(t, examine(t, o, doctor.Config{}, "retrying"), doctor.Warning, `"\x1b[2Jfailed loose"`)
	one(t, examine(t, o, doctor.Config{}, "waiting-keys"), doctor.Warning, `"customer-7" waits`, `message "head"`, "failed head")
}

func TestAQueueThatKeepsFailingIsAProblem(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	for _, queue := range []string{"in backoff", "slowly probed", "just begun", "abandoned", "paused"} {
		o.Fill(queue, 40, 0)
		o.Postpone(queue, "500: \x1b[2Jbroken", time.Hour)
	}
	for _, queue := range []string{"slowly probed", "abandoned"} {
		o.Fill(queue, 5, 0)
	}
	for _, queue := range []string{"in backoff", "slowly probed", "abandoned", "paused"} {
		o.Age(queue, 80*time.Second)
	}
	o.Exec(`UPDATE @schema@.messages SET failed_at = failed_at - interval '1 hour' WHERE queue = 'abandoned'`)
	require.NoError(t, o.Pause(t.Context(), "paused"))
	for queue, age := range map[string]time.Duration{"a few retries": 2 * time.Minute, "many retries": time.Hour} {
		o.Publish(queue, "", "a")
		o.Start(subscriber.Config{Queue: queue, Handler: func(context.Context, *subscriber.Message) error {
			return subscriber.RetryAfter(time.Hour, errors.New("no such account"))
		}})
		o.Await(queue, func(q broker.QueueStatus) bool { return q.Retrying.N == 1 })
		o.Age(queue, age)
	}

	got := map[string][]doctor.Finding{}
	for _, f := range examine(t, o, doctor.Config{MaxWait: time.Minute}, "unattended", "stalled", "failing", "slow", "backlog") {
		got[f.Check+" "+f.Queue] = append(got[f.Check+" "+f.Queue], f)
	}
	require.Len(t, got, 4, got)
	stalled := one(t, got["stalled in backoff"], doctor.Problem, "failing for 1m", "40 retrying", `"500: \x1b[2Jbroken"`)
	require.Contains(t, stalled.Fix, "dead add 'in backoff' ID")
	one(t, got["stalled slowly probed"], doctor.Problem, "5 messages ready", "broken")
	one(t, got["unattended abandoned"], doctor.Problem, "nobody is draining", "broken")
	one(t, got["failing many retries"], doctor.Problem, "failing for 1h", "no such account")
}

func TestAKeyHeldByADeletedDeadLetterIsNamed(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Publish("orders", "orphan", "deleted")
	o.Publish("orders", "rightly held", "kept")
	o.Publish("otherwise empty", "lonely", "deleted")
	o.Fill("orders", 200, 0)
	for _, queue := range []string{"orders", "otherwise empty"} {
		o.Drain(subscriber.Config{Queue: queue, HoldKeys: true, Handler: func(context.Context, *subscriber.Message) error {
			return subscriber.Reject(errors.New("no"))
		}})
	}
	require.Empty(t, examine(t, o, doctor.Config{}, "orphaned-keys"))

	o.Exec(`DELETE FROM @schema@.dead_letters WHERE id = 'deleted'`)
	findings := examine(t, o, doctor.Config{}, "orphaned-keys")
	require.Len(t, findings, 2)
	require.NotContains(t, one(t, findings[:1], doctor.Problem, `"orders"`, `"orphan"`).Summary, "rightly held")
	one(t, findings[1:], doctor.Problem, `"otherwise empty"`, `"lonely"`)
}

func TestAHeldKeyIsAProblem(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Publish("orders", "customer-7", "head", "behind")
	o.Drain(subscriber.Config{Queue: "orders", HoldKeys: true, Handler: func(context.Context, *subscriber.Message) error {
		return subscriber.Reject(errors.New("no such account"))
	}})
	one(t, examine(t, o, doctor.Config{}, "waiting-keys"), doctor.Problem, `"customer-7"`, `dead letter "head"`, "no such account")

	_, err := o.Redrive(t.Context(), broker.DeadFilter{Queue: "orders"})
	require.NoError(t, err)
	require.Empty(t, examine(t, o, doctor.Config{MaxWait: time.Hour}, "waiting-keys", "dead-letters"))
}
