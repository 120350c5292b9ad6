package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
)

func (f *fixture) bind(bindings ...broker.Binding) {
	f.t.Helper()
	for _, binding := range bindings {
		require.NoError(f.t, f.broker().Bind(f.t.Context(), binding))
	}
}

func TestBindingsRouteBySubject(t *testing.T) {
	t.Parallel()
	bothWays(t, outbox.Config{}, func(t *testing.T, f *fixture) {
		f.bind(
			broker.Binding{From: "src", To: "all"},
			broker.Binding{From: "src", To: "all", Subject: "a.*"},
			broker.Binding{From: "src", To: "one", Subject: "a.*"},
			broker.Binding{From: "src", To: "rest", Subject: "a.>"},
			broker.Binding{From: "src", To: "literal", Subject: `x+(y)\d.[z]`},
			broker.Binding{From: "src", To: "default", Subject: "src"},
			broker.Binding{From: "src", To: "moved", Subject: "*.b.*", Move: true},
			broker.Binding{From: "all", To: "chained"},
			broker.Binding{From: "all", To: "src"})
		subjects := []string{"a", "a.b", "a.b.c", "aXb", "b.a.c", `x+(y)\d.[z]`, "xxy1.z"}
		for _, subject := range subjects {
			f.send(f.pool, outbox.Message{Queue: "src", ID: subject, Subject: subject})
		}
		f.send(f.pool, outbox.Message{Queue: "src", ID: "none"})
		require.Equal(t, map[string][]string{
			"src":     {"a", "a.b", "aXb", "b.a.c", `x+(y)\d.[z]`, "xxy1.z", "none"},
			"all":     append(subjects, "none"),
			"one":     {"a.b"},
			"rest":    {"a.b", "a.b.c"},
			"literal": {`x+(y)\d.[z]`},
			"default": {"none"},
			"moved":   {"a.b.c"},
		}, f.storedIDs())
	})
}

func TestACopyKeepsEverythingAndWakesItsQueue(t *testing.T) {
	t.Parallel()
	bothWays(t, outbox.Config{}, func(t *testing.T, f *fixture) {
		f.bind(broker.Binding{From: "src", To: "copy"})
		delivered, headers := f.deliveries("copy"), map[string]string{"h": "v"}
		f.send(f.pool, outbox.Message{Queue: "src", Delay: time.Hour})
		id := f.send(f.pool, outbox.Message{Queue: "src", Key: "k", Headers: headers, Payload: []byte("p")}).ID
		m := receive(t, delivered)
		require.Equal(t, []string{id, "copy", "src", "k", "p"}, []string{m.ID, m.Queue, m.Subject, m.Key, string(m.Payload)})
		require.Equal(t, headers, m.Headers)
		require.Empty(t, delivered, "the timer's copy waits too")
	})
}

func TestEachQueueHasItsOwnOrderAndFailures(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	f.bind(broker.Binding{From: "src", To: "copy"})
	f.subscribe(subscriber.Config{Queue: "src", HoldKeys: true, Handler: func(context.Context, *subscriber.Message) error {
		return subscriber.Reject(errors.New("no"))
	}})
	delivered := f.deliveries("copy")
	msgs := make([]outbox.Message, 200)
	for i := range msgs {
		// Rows go in by deduplication key, which here runs against the batch's order.
		msgs[i] = outbox.Message{Queue: "src", Key: "k", ID: fmt.Sprint(i), DedupKey: fmt.Sprint(999 - i)}
	}
	f.publish(f.pool, msgs...)
	for _, m := range msgs {
		require.Equal(t, m.ID, receive(t, delivered).ID)
	}
	f.await(`SELECT array_agg(queue || ' ' || id) = '{"src 0"}' FROM ` + f.schema + `.dead_letters`)
	require.Len(t, f.storedIDs()["src"], len(msgs)-1)
}

func TestDeduplicationIsPerDestinationAndCancelFollowsBindings(t *testing.T) {
	t.Parallel()
	bothWays(t, outbox.Config{}, func(t *testing.T, f *fixture) {
		f.bind(broker.Binding{From: "src", To: "copy"})
		duplicate := func(id string) bool {
			return f.send(f.pool, outbox.Message{Queue: "src", ID: id, DedupKey: "d"}).Duplicate
		}
		require.False(t, duplicate("first"))
		require.True(t, duplicate("second"))
		require.Equal(t, outbox.Cancelled, f.cancel(f.pool, "copy", "d"))
		require.False(t, duplicate("third"), "one of its queues took it")
		require.Equal(t, map[string][]string{"src": {"first"}, "copy": {"third"}}, f.storedIDs())

		require.Equal(t, outbox.Cancelled, f.cancel(f.pool, "src", "d"))
		require.Empty(t, f.stored())
	})
}
