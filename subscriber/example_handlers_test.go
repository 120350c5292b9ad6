package subscriber_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

// orPanic keeps the examples short. A program would return the error.
func orPanic(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// exampleQueue returns a broker whose queue "orders" holds the payloads, under one key.
func exampleQueue(payloads ...string) (b *broker.Broker, pool *pgxpool.Pool, cleanup func()) {
	pool, cleanup = testenv.ExamplePool()
	_, err := pool.Exec(context.Background(), `SELECT postern.publish('orders', p, key => 'k') FROM unnest($1::text[]) p`, payloads)
	orPanic(err)
	b, err = broker.New(pool, broker.Config{Logger: slog.New(slog.DiscardHandler)})
	orPanic(err)
	return b, pool, cleanup
}

func printDead(b *broker.Broker) {
	for dead, err := range b.ReadDead(context.Background(), broker.DeadFilter{}) {
		orPanic(err)
		fmt.Printf("dead: %s (%s)\n", dead.Payload, dead.Error)
	}
}

// What a handler returns is the message's outcome. Drain ends these examples once the queue is empty.
func ExampleHandler() {
	b, _, cleanup := exampleQueue("teapot")
	defer cleanup()

	outcomes := []error{
		errors.New("the bank did not answer"), // waits as the retry policy says
		subscriber.RetryAfter(10*time.Millisecond, errors.New("rate limited")),
		subscriber.Snooze(10 * time.Millisecond),                 // spends no attempt
		subscriber.Pause(0, errors.New("the bank is down")),      // nor does this, and all messages wait
		subscriber.Reject(errors.New("the card does not exist")), // no further attempt
	}
	orPanic(b.Subscribe(context.Background(), subscriber.Config{
		Queue: "orders", Drain: true, Retry: subscriber.Constant(10 * time.Millisecond),
		Handler: func(_ context.Context, m *subscriber.Message) (err error) {
			err, outcomes = outcomes[0], outcomes[1:]
			fmt.Printf("attempt %d: %v\n", m.Attempt, err)
			return err
		},
	}))
	printDead(b)
	// Output:
	// attempt 1: the bank did not answer
	// attempt 2: rate limited
	// attempt 3: snoozed
	// attempt 3: the bank is down
	// attempt 3: the card does not exist
	// dead: teapot (the card does not exist)
}

func ExampleBatchHandler() {
	b, _, cleanup := exampleQueue("teapot", "kettle", "cup", "saucer", "unicorn")
	defer cleanup()

	orPanic(b.Subscribe(context.Background(), subscriber.Config{
		Queue: "orders", Drain: true, BatchSize: 3,
		BatchHandler: func(_ context.Context, batch []*subscriber.Message) []error {
			fmt.Println("batch of", len(batch))
			outcomes := make([]error, len(batch))
			for i, m := range batch {
				if string(m.Payload) == "unicorn" {
					outcomes[i] = subscriber.Reject(errors.New("not in the catalogue"))
				}
			}
			return outcomes
		},
	}))
	printDead(b)
	// Output:
	// batch of 3
	// batch of 2
	// dead: unicorn (not in the catalogue)
}

// A policy is a function, so it can look at the error and build on the ready-made ones.
func ExampleRetryPolicy() {
	errForbidden := errors.New("forbidden")
	patient := subscriber.Linear(time.Second, 2*time.Second)
	var policy subscriber.RetryPolicy = func(attempt int, err error) (time.Duration, bool) {
		if errors.Is(err, errForbidden) {
			return subscriber.NoRetry()(attempt, err)
		}
		return patient(attempt, err)
	}

	for attempt, err := range []error{context.DeadlineExceeded, context.DeadlineExceeded, context.DeadlineExceeded, errForbidden} {
		fmt.Println(policy(attempt+1, err))
	}
	fmt.Println(subscriber.Exponential(time.Second, time.Minute)(10_000, errForbidden))
	// Output:
	// 1s true
	// 2s true
	// 2s true
	// 0s false
	// 1m0s true
}

func ExampleConfig_timeout() {
	b, _, cleanup := exampleQueue("teapot")
	defer cleanup()

	orPanic(b.Subscribe(context.Background(), subscriber.Config{
		Queue: "orders", Drain: true, Timeout: 10 * time.Millisecond, Retry: subscriber.NoRetry(),
		Handler: func(ctx context.Context, _ *subscriber.Message) error {
			<-ctx.Done()
			return ctx.Err()
		},
	}))
	printDead(b)
	// Output:
	// dead: teapot (context deadline exceeded)
}

func ExampleMiddleware() {
	b, _, cleanup := exampleQueue("teapot")
	defer cleanup()

	announce := func(next subscriber.Handler) subscriber.Handler {
		return func(ctx context.Context, m *subscriber.Message) error {
			err := next(ctx, m)
			fmt.Printf("%s, attempt %d: %v\n", m.Queue, m.Attempt, err)
			return err
		}
	}
	orPanic(b.Subscribe(context.Background(), subscriber.Config{
		Queue: "orders", Drain: true, Middleware: []subscriber.Middleware{announce},
		Handler: func(context.Context, *subscriber.Message) error { return nil },
	}))
	// Output:
	// orders, attempt 1: <nil>
}

func ExampleJSON() {
	b, _, cleanup := exampleQueue(`{"item": "teapot"}`, `<order/>`)
	defer cleanup()

	type Order struct{ Item string }
	orPanic(b.Subscribe(context.Background(), subscriber.Config{
		Queue: "orders", Drain: true,
		Handler: subscriber.JSON(func(_ context.Context, m subscriber.Decoded[Order]) error {
			fmt.Println("ordered:", m.Value.Item)
			return nil
		}),
	}))
	printDead(b)
	// Output:
	// ordered: teapot
	// dead: <order/> (decode the payload as JSON: invalid character '<' looking for beginning of value)
}

// The message behind one that does not decode waits for a later batch, so that it cannot overtake.
func ExampleJSONBatch() {
	b, _, cleanup := exampleQueue(`1`, `2`, `"three"`, `4`)
	defer cleanup()

	orPanic(b.Subscribe(context.Background(), subscriber.Config{
		Queue: "orders", Drain: true,
		BatchHandler: subscriber.JSONBatch(func(_ context.Context, batch []subscriber.Decoded[int]) []error {
			fmt.Println(batch[0].Value, "to", batch[len(batch)-1].Value)
			return nil
		}),
	}))
	printDead(b)
	// Output:
	// 1 to 2
	// 4 to 4
	// dead: "three" (decode the payload as JSON: json: cannot unmarshal string into Go value of type int)
}

// The handler's write, its own message and the acknowledgement commit together.
func ExampleMessage_AckTx() {
	ctx := context.Background()
	b, pool, cleanup := exampleQueue("teapot")
	defer cleanup()
	_, err := pool.Exec(ctx, `CREATE TABLE shipments (item text)`)
	orPanic(err)
	publisher, err := outbox.New(outbox.Config{})
	orPanic(err)

	orPanic(b.Subscribe(ctx, subscriber.Config{
		Queue: "orders", Drain: true,
		Handler: func(ctx context.Context, m *subscriber.Message) error {
			return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
				if _, err := tx.Exec(ctx, `INSERT INTO shipments VALUES ($1)`, string(m.Payload)); err != nil {
					return err
				}
				if _, err := publisher.Publish(ctx, tx, outbox.Message{Queue: "shipped", Payload: m.Payload}); err != nil {
					return err
				}
				return m.AckTx(ctx, tx)
			})
		},
	}))

	var shipments, queues []string
	orPanic(pool.QueryRow(ctx, `SELECT ARRAY(TABLE shipments), ARRAY(SELECT queue FROM postern.messages)`).Scan(&shipments, &queues))
	fmt.Println(shipments, queues)
	// Output:
	// [teapot] [shipped]
}

// An asynchronous client's callback gives the outcome, after the handler has returned.
func ExampleMessage_Defer() {
	b, _, cleanup := exampleQueue("teapot", "kettle")
	defer cleanup()

	sendAsync := func(payload []byte, done func(error)) {
		time.AfterFunc(10*time.Millisecond, func() {
			fmt.Printf("sent %s\n", payload)
			done(nil)
		})
	}
	orPanic(b.Subscribe(context.Background(), subscriber.Config{
		Queue: "orders", Drain: true,
		Handler: func(_ context.Context, m *subscriber.Message) error {
			sendAsync(m.Payload, m.Defer())
			return nil
		},
	}))
	// Output:
	// sent teapot
	// sent kettle
}

func ExampleConfig_holdKeys() {
	ctx := context.Background()
	b, _, cleanup := exampleQueue("placed", "paid")
	defer cleanup()

	outcome := subscriber.Reject(errors.New("a bug"))
	cfg := subscriber.Config{
		Queue: "orders", Drain: true, HoldKeys: true,
		Handler: func(_ context.Context, m *subscriber.Message) error {
			fmt.Printf("%s: %v\n", m.Payload, outcome)
			return outcome
		},
	}
	orPanic(b.Subscribe(ctx, cfg))

	outcome = nil
	redriven, err := b.Redrive(ctx, broker.DeadFilter{Queue: "orders"})
	orPanic(err)
	fmt.Println("redriven:", redriven)
	orPanic(b.Subscribe(ctx, cfg))
	// Output:
	// placed: a bug
	// redriven: 1
	// placed: <nil>
	// paid: <nil>
}
