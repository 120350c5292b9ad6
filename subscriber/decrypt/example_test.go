package decrypt_test

import (
	"context"
	"fmt"
	"log"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/outbox/keyring"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/subscriber/decrypt"
	"github.com/postern-outbox/postern/test/testenv"
)

func Example() {
	ctx := context.Background()
	pool, cleanup := testenv.ExamplePool()
	defer cleanup()

	// A real key comes from keyring.Load or the environment.
	ring, err := keyring.Parse("v1:ZXhhbXBsZSBrZXksIG5ldmVyIHVzZSB0aGlzIG9uZS4=")
	if err != nil {
		log.Panic(err)
	}
	publisher, err := outbox.New(outbox.Config{Hooks: []outbox.Hook{ring.Seal}})
	if err != nil {
		log.Panic(err)
	}
	if _, err := publisher.Publish(ctx, pool, outbox.Message{Queue: "orders", Payload: []byte("a surprise")}); err != nil {
		log.Panic(err)
	}
	var readable bool
	if err := pool.QueryRow(ctx, `SELECT position('surprise' IN payload) > 0 FROM postern.messages`).Scan(&readable); err != nil {
		log.Panic(err)
	}
	fmt.Println("readable in the table:", readable)

	b, err := broker.New(pool, broker.Config{})
	if err != nil {
		log.Panic(err)
	}
	err = b.Subscribe(ctx, subscriber.Config{
		Queue: "orders", Drain: true, Middleware: []subscriber.Middleware{decrypt.Middleware(ring)},
		Handler: func(_ context.Context, m *subscriber.Message) error {
			fmt.Printf("handled: %s\n", m.Payload)
			return nil
		},
	})
	if err != nil {
		log.Panic(err)
	}
	// Output:
	// readable in the table: false
	// handled: a surprise
}
