package broker_test

import (
	"context"
	"fmt"
	"log"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

func ExampleBroker_Subscribe() {
	// A service would take this context from signal.NotifyContext.
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pool, cleanup := testenv.ExamplePool()
	defer cleanup()
	b, err := broker.New(pool, broker.Config{})
	if err != nil {
		log.Panic(err)
	}

	received, stopped := make(chan string), make(chan error)
	go func() {
		stopped <- b.Subscribe(ctx, subscriber.Config{
			Queue: "orders",
			Handler: func(_ context.Context, m *subscriber.Message) error {
				received <- string(m.Payload)
				return nil
			},
		})
	}()

	if _, err := pool.Exec(ctx, `SELECT postern.publish('orders', 'teapot')`); err != nil {
		log.Panic(err)
	}
	fmt.Println("received:", <-received)
	stop()
	fmt.Println("stopped:", <-stopped)
	// Output:
	// received: teapot
	// stopped: <nil>
}
