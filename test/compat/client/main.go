//go:build compat

// Client is an application that uses Postern's Go API. The tests build this
// file against each release and against this tree, so it may use only what the
// oldest release has.
//
//	client fill PUBLISHER_URL SUBSCRIBER_URL KEYS_FILE
//	client publish PUBLISHER_URL NAME
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/outbox/keyring"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/subscriber/inbox"
)

func main() {
	switch args := os.Args[1:]; {
	case len(args) == 4 && args[0] == "fill":
		fill(connect(args[1]), connect(args[2]), must(keyring.Load(args[3])))
	case len(args) == 3 && args[0] == "publish":
		publish(connect(args[1]), args[2])
	default:
		log.Fatal("usage: client fill PUBLISHER_URL SUBSCRIBER_URL KEYS_FILE | publish PUBLISHER_URL NAME")
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func connect(url string) *pgxpool.Pool { return must(pgxpool.New(context.Background(), url)) }

// publish sends the ids NAME.KEY/1, NAME.KEY/2 and so on to the queue "orders"
// until SIGTERM, singly and in batches, and prints each id once it is committed.
func publish(pool *pgxpool.Pool, name string) {
	stopped, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	ctx := context.Background()
	publisher := must(outbox.New(outbox.Config{}))
	last := map[string]int{}
	for round := 0; stopped.Err() == nil; round++ {
		var batch []outbox.Message
		for i := range 1 + round%3 {
			key := fmt.Sprintf("%s.%d", name, (round+i/2)%4)
			last[key]++
			m := message("orders", key, last[key])
			if round%5 == 0 {
				m.DedupKey = m.ID
			}
			batch = append(batch, m)
		}
		check(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			_, err := publisher.Publish(ctx, tx, batch...)
			return err
		}))
		for _, m := range batch {
			fmt.Println(m.ID)
		}
		time.Sleep(50 * time.Millisecond) // sets the rate
	}
}

// message has an id that tells its key and its place in that key.
func message(queue, key string, n int) outbox.Message {
	id := fmt.Sprintf("%s/%d", key, n)
	return outbox.Message{
		Queue: queue, Key: key, ID: id, Subject: queue + ".placed",
		Headers: map[string]string{"Tenant": "acme"}, Payload: []byte("payload of " + id),
	}
}

// fill leaves a queue in each state, named after it. Each has a/1 to a/3 and /1,
// which has no key. Whatever waits, waits for an hour.
func fill(publishing, subscribing *pgxpool.Pool, ring *keyring.Ring) {
	ctx := context.Background()
	plain := must(outbox.New(outbox.Config{}))
	sealing := must(outbox.New(outbox.Config{Hooks: []outbox.Hook{ring.Seal}}))
	for _, queue := range []string{"waiting", "paused", "bound", "sealed", "scheduled", "retrying", "snoozed", "dead", "held", "leased"} {
		publisher := plain
		if queue == "sealed" {
			publisher = sealing
		}
		batch := []outbox.Message{message(queue, "a", 1), message(queue, "a", 2), message(queue, "a", 3), message(queue, "", 1)}
		if queue == "scheduled" {
			batch[3].Delay, batch[3].DedupKey = time.Hour, "timer"
		}
		must(publisher.Publish(ctx, publishing, batch...))
	}
	must(plain.Publish(ctx, publishing, outbox.Message{Queue: "scheduled", DedupKey: "mistake", Delay: time.Hour}))
	if result := must(plain.Cancel(ctx, publishing, "scheduled", "mistake")); result != outbox.Cancelled {
		log.Fatalf("cancel: %s", result)
	}

	b := must(broker.New(subscribing, broker.Config{}))
	failure := errors.New("out of stock")
	fail(b, subscriber.Config{Queue: "retrying"}, 2, subscriber.RetryAfter(time.Hour, failure))
	fail(b, subscriber.Config{Queue: "snoozed"}, 2, subscriber.Snooze(time.Hour))
	fail(b, subscriber.Config{Queue: "held", HoldKeys: true}, 2, subscriber.Reject(failure))
	fail(b, subscriber.Config{Queue: "dead"}, 4, subscriber.Reject(failure))

	must(plain.Publish(ctx, publishing, message("acknowledged", "a", 1)))
	in := must(inbox.New(inbox.Config{}))
	check(b.Subscribe(ctx, subscriber.Config{Queue: "acknowledged", Drain: true, Handler: func(ctx context.Context, m *subscriber.Message) error {
		check(pgx.BeginFunc(ctx, subscribing, func(tx pgx.Tx) error {
			must(in.Record(ctx, tx, "billing", m.ID))
			return m.AckTx(ctx, tx)
		}))
		return nil
	}}))

	check(b.Subscribe(ctx, subscriber.Config{Queue: "leased", Lease: time.Hour, LeaseSize: 4, Handler: func(context.Context, *subscriber.Message) error {
		os.Exit(0) // dies with the lease in hand
		return nil
	}}))
	log.Fatal("no message was leased")
}

// fail subscribes until n messages have had the outcome stored.
func fail(b *broker.Broker, cfg subscriber.Config, n int64, outcome error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var (
		called sync.Map // tells the outcomes from the releases of messages that never ran
		stored atomic.Int64
	)
	cfg.Handler = func(_ context.Context, m *subscriber.Message) error {
		called.Store(m.ID, true)
		return outcome
	}
	cfg.Hooks.Flushed = func(_ string, results []subscriber.Result, _ time.Duration) {
		for _, r := range results {
			if _, ok := called.LoadAndDelete(r.Message.ID); ok && stored.Add(1) == n {
				cancel()
			}
		}
	}
	check(b.Subscribe(ctx, cfg))
}
