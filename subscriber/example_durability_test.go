package subscriber_test

import (
	"context"
	"fmt"

	"github.com/postern-outbox/postern/subscriber"
)

// How outcomes are stored decides what a crash can repeat. No choice here loses a message.
func ExampleConfig_durability() {
	for _, cfg := range []subscriber.Config{
		{FlushSize: 1},   // one outcome at a time: the least to repeat
		{},               // in batches, each of which waits for the disk
		{AsyncAck: true}, // in batches that a crash of PostgreSQL can undo
	} {
		b, _, cleanup := exampleQueue("teapot")
		cfg.Queue, cfg.Drain = "orders", true
		cfg.Handler = func(_ context.Context, m *subscriber.Message) error {
			fmt.Printf("shipped %s\n", m.Payload)
			return nil
		}
		orPanic(b.Subscribe(context.Background(), cfg))
		cleanup()
	}
	// Output:
	// shipped teapot
	// shipped teapot
	// shipped teapot
}
