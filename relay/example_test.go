package relay_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

// printer is a sink for which a message is stored once it is printed.
type printer struct{}

func (printer) Write(_ context.Context, batch []relay.Message) []error {
	outcomes := make([]error, len(batch))
	var down error
	for i, m := range batch {
		// After a failure nothing more is tried, so no message overtakes its key's.
		if down == nil {
			_, down = fmt.Printf("%s: %s\n", m.Subject, m.Payload)
		}
		if down != nil {
			outcomes[i] = relay.Unavailable(down)
		}
	}
	return outcomes
}

func (printer) Check(context.Context) error { return nil }
func (printer) Close() error                { return nil }

// A queue is drained into a sink of one's own.
func Example() {
	ctx := context.Background()
	pool, cleanup := testenv.ExamplePool()
	defer cleanup()
	publisher, err := outbox.New(outbox.Config{})
	if err != nil {
		log.Fatal(err)
	}
	if _, err := publisher.Publish(ctx, pool, outbox.Message{Queue: "orders", Subject: "orders.paid", Payload: []byte("42")}); err != nil {
		log.Fatal(err)
	}

	b, err := broker.New(pool, broker.Config{})
	if err != nil {
		log.Fatal(err)
	}
	r, err := relay.New(relay.Config{
		Routes: []relay.Route{{
			Source: relay.QueueSource{Broker: b, Subscriber: subscriber.Config{Queue: "orders"}},
			Sink:   printer{},
		}},
		Drain:  true,
		Logger: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := r.Run(ctx); err != nil {
		log.Fatal(err)
	}
	fmt.Println("delivered:", r.Status()[0].Delivered)
	// Output:
	// orders.paid: 42
	// delivered: 1
}
