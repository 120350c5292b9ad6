package broker_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/internal/testenv"
	"github.com/postern-outbox/postern/subscriber"
)

func ExampleBroker_Redrive() {
	ctx := context.Background()
	pool, cleanup := testenv.ExamplePool()
	defer cleanup()
	b, err := broker.New(pool, broker.Config{Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		log.Panic(err)
	}
	if _, err := pool.Exec(ctx, `SELECT postern.publish('orders', '{}', id => 'order-1')`); err != nil {
		log.Panic(err)
	}
	err = b.Subscribe(ctx, subscriber.Config{Queue: "orders", Drain: true, Handler: func(context.Context, *subscriber.Message) error {
		return subscriber.Reject(errors.New("unknown currency"))
	}})
	if err != nil {
		log.Panic(err)
	}

	filter := broker.DeadFilter{Queue: "orders", ErrorContains: "currency"}
	for letter, err := range b.ListDead(ctx, filter) {
		if err != nil {
			log.Panic(err)
		}
		fmt.Println(letter.ID, "died of:", letter.Error)
	}
	redriven, err := b.Redrive(ctx, filter)
	fmt.Println("redriven:", redriven, err)
	// Output:
	// order-1 died of: unknown currency
	// redriven: 1 <nil>
}

func ExampleBroker_Bind() {
	ctx := context.Background()
	pool, cleanup := testenv.ExamplePool()
	defer cleanup()
	b, err := broker.New(pool, broker.Config{})
	if err != nil {
		log.Panic(err)
	}

	if err := b.Bind(ctx, broker.Binding{From: "orders", To: "billing", Subject: "order.*.paid"}); err != nil {
		log.Panic(err)
	}
	for _, subject := range []string{"order.eu.placed", "order.eu.paid"} {
		if _, err := pool.Exec(ctx, `SELECT postern.publish('orders', '{}', subject => $1)`, subject); err != nil {
			log.Panic(err)
		}
	}
	status, err := b.Status(ctx)
	if err != nil {
		log.Panic(err)
	}
	for _, q := range status.Queues {
		fmt.Println(q.Queue, q.Ready)
	}
	// Output:
	// billing 1
	// orders 2
}

func ExampleBroker_Pause() {
	ctx := context.Background()
	pool, cleanup := testenv.ExamplePool()
	defer cleanup()
	b, err := broker.New(pool, broker.Config{})
	if err != nil {
		log.Panic(err)
	}
	if _, err := pool.Exec(ctx, `SELECT postern.publish('mail', 'sent by mistake') FROM generate_series(1, 3)`); err != nil {
		log.Panic(err)
	}

	if err := b.Pause(ctx, "mail"); err != nil {
		log.Panic(err)
	}
	purged, err := b.Purge(ctx, "mail")
	if err != nil {
		log.Panic(err)
	}
	fmt.Println("purged:", purged, b.Resume(ctx, "mail"))
	// Output: purged: 3 <nil>
}
