package broker_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

// orPanic keeps the examples short. A program would return the error.
func orPanic(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func exampleBroker() (b *broker.Broker, pool *pgxpool.Pool, cleanup func()) {
	pool, cleanup = testenv.ExamplePool()
	b, err := broker.New(pool, broker.Config{Logger: slog.New(slog.DiscardHandler)})
	orPanic(err)
	return b, pool, cleanup
}

// exampleDeadLetter returns a broker whose queue "orders" has rejected the message "order-1".
func exampleDeadLetter() (b *broker.Broker, cleanup func()) {
	ctx := context.Background()
	b, pool, cleanup := exampleBroker()
	_, err := pool.Exec(ctx, `SELECT postern.publish('orders', '{}', id => 'order-1')`)
	orPanic(err)
	orPanic(b.Subscribe(ctx, subscriber.Config{Queue: "orders", Drain: true, Handler: func(context.Context, *subscriber.Message) error {
		return subscriber.Reject(errors.New("unknown currency"))
	}}))
	return b, cleanup
}

func ExampleBroker_Redrive() {
	ctx := context.Background()
	b, cleanup := exampleDeadLetter()
	defer cleanup()

	filter := broker.DeadFilter{Queue: "orders", ErrorContains: "currency"}
	for letter, err := range b.ListDead(ctx, filter) {
		orPanic(err)
		fmt.Println(letter.ID, "died of:", letter.Error)
	}
	redriven, err := b.Redrive(ctx, filter)
	fmt.Println("redriven:", redriven, err)
	// Output:
	// order-1 died of: unknown currency
	// redriven: 1 <nil>
}

// Dead letters never expire by themselves.
func ExampleBroker_PruneDead() {
	ctx := context.Background()
	b, cleanup := exampleDeadLetter()
	defer cleanup()

	fmt.Println(b.PruneDead(ctx, broker.DeadFilter{OlderThan: 30 * 24 * time.Hour}))
	fmt.Println(b.PruneDead(ctx, broker.DeadFilter{Queue: "orders", IDs: []string{"order-1"}}))
	// Output:
	// 0 <nil>
	// 1 <nil>
}

func ExampleBroker_Bind() {
	ctx := context.Background()
	b, pool, cleanup := exampleBroker()
	defer cleanup()

	orPanic(b.Bind(ctx, broker.Binding{From: "orders", To: "billing", Subject: "order.*.paid"}))
	for _, subject := range []string{"order.eu.placed", "order.eu.paid"} {
		_, err := pool.Exec(ctx, `SELECT postern.publish('orders', '{}', subject => $1)`, subject)
		orPanic(err)
	}
	status, err := b.Status(ctx)
	orPanic(err)
	for _, q := range status.Queues {
		fmt.Println(q.Queue, q.Ready)
	}
	// Output:
	// billing 1
	// orders 2
}

func ExampleBroker_Pause() {
	ctx := context.Background()
	b, pool, cleanup := exampleBroker()
	defer cleanup()
	_, err := pool.Exec(ctx, `SELECT postern.publish('mail', 'sent by mistake') FROM generate_series(1, 3)`)
	orPanic(err)

	orPanic(b.Pause(ctx, "mail"))
	purged, err := b.Purge(ctx, "mail")
	orPanic(err)
	fmt.Println("purged:", purged, b.Resume(ctx, "mail"))
	// Output: purged: 3 <nil>
}
