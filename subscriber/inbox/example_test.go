package inbox_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/subscriber/inbox"
	"github.com/postern-outbox/postern/test/testenv"
)

func Example() {
	ctx := context.Background()
	pool, cleanup := testenv.ExamplePool()
	defer cleanup()
	in, err := inbox.New(inbox.Config{})
	if err != nil {
		log.Panic(err)
	}

	// The ids could be the Postern-Id headers of webhook requests.
	for _, id := range []string{"payment-1", "payment-1", "payment-2"} {
		err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			seen, err := in.Record(ctx, tx, "billing", id)
			if err != nil || seen {
				return err
			}
			fmt.Println("book", id) // in tx
			return nil
		})
		if err != nil {
			log.Panic(err)
		}
	}
	fmt.Println(in.Prune(ctx, pool, 30*24*time.Hour))
	// Output:
	// book payment-1
	// book payment-2
	// 0 <nil>
}
