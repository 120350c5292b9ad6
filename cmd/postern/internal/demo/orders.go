package demo

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/postern-outbox/postern/outbox"
)

const (
	shopWriters = 8
	// A multiple of shopWriters, so that each customer has one writer, and
	// with it an order of commits to check against.
	shopCustomers = 1000
	declineEvery  = 11
)

var errCardDeclined = errors.New("card declined")

// placeOrders plays a shop. It commits count orders with their events, and
// rolls some others back after their event was published.
func placeOrders(ctx context.Context, pool *pgxpool.Pool, publisher *outbox.Publisher, count int, ledger *ledger) error {
	if _, err := pool.Exec(ctx, "CREATE TABLE public.orders (id bigint PRIMARY KEY, customer text NOT NULL, cents int NOT NULL)"); err != nil {
		return err
	}
	place := func(ctx context.Context, order int, declined bool) error {
		customer, cents := fmt.Sprintf("customer-%d", order%shopCustomers), 500+order%9500
		event := []outbox.Message{{
			Queue:   Queue,
			Subject: Queue + ".placed",
			Key:     customer,
			Payload: fmt.Appendf(nil, `{"order":%d,"customer":%q,"cents":%d}`, order, customer, cents),
		}}
		var receipts []outbox.Receipt
		err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) (err error) {
			if _, err := tx.Exec(ctx, "INSERT INTO public.orders VALUES ($1, $2, $3)", order, customer, cents); err != nil {
				return err
			}
			if receipts, err = publisher.Publish(ctx, tx, event...); err == nil && declined {
				return errCardDeclined
			}
			return err
		})
		switch {
		case err == nil:
			ledger.commit(event, receipts)
		case errors.Is(err, errCardDeclined):
			ledger.rollBack(receipts[0].ID)
		default:
			return err
		}
		return nil
	}

	writers, ctx := errgroup.WithContext(ctx)
	for writer := range shopWriters {
		writers.Go(func() error {
			for order := writer; order < count; order += shopWriters {
				if order%declineEvery == 0 {
					if err := place(ctx, order, true); err != nil {
						return err
					}
				}
				if err := place(ctx, order, false); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return writers.Wait()
}
