package main

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
)

const tables = `
CREATE TABLE IF NOT EXISTS orders (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, item text NOT NULL, status text NOT NULL);
CREATE TABLE IF NOT EXISTS warehouse_steps (n bigint GENERATED ALWAYS AS IDENTITY, order_id bigint REFERENCES orders, step text NOT NULL)`

// event says that an order has a new status.
type event struct {
	Order  int64  `json:"order"`
	Status string `json:"status"`
}

var (
	// The key keeps each order's events in sequence, however many workers there are.
	events = outbox.JSONQueue[event]{
		Name:    "orders",
		Key:     func(e event) string { return orderKey(e.Order) },
		Subject: func(e event) string { return "orders." + e.Status },
	}
	deadlines = outbox.JSONQueue[int64]{Name: "payment-deadlines"}

	errNotOpen = errors.New("the order is not waiting for a payment")
)

func orderKey(order int64) string { return strconv.FormatInt(order, 10) }

type shop struct {
	pool      *pgxpool.Pool
	publisher outbox.Sender
	payWithin time.Duration
}

// place commits the order, its event and its timer together, or none of them.
func (s *shop) place(ctx context.Context, item string) (order int64, err error) {
	err = pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		if err := tx.QueryRow(ctx, `INSERT INTO orders (item, status) VALUES ($1, 'placed') RETURNING id`, item).Scan(&order); err != nil {
			return err
		}
		if _, err := events.Publish(ctx, s.publisher, tx, event{order, "placed"}); err != nil {
			return err
		}
		timer, err := deadlines.Message(order)
		if err != nil {
			return err
		}
		timer.Delay, timer.DedupKey = s.payWithin, orderKey(order)
		_, err = s.publisher.Publish(ctx, tx, timer)
		return err
	})
	return order, err
}

func (s *shop) pay(ctx context.Context, order int64) error {
	return pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		if err := s.conclude(ctx, tx, event{order, "paid"}); err != nil {
			return err
		}
		// If the timer is firing just now, its handler will find the order paid.
		_, err := s.publisher.Cancel(ctx, tx, deadlines.Name, orderKey(order))
		return err
	})
}

func (s *shop) conclude(ctx context.Context, tx pgx.Tx, e event) error {
	tag, err := tx.Exec(ctx, `UPDATE orders SET status = $2 WHERE id = $1 AND status = 'placed'`, e.Order, e.Status)
	if err != nil {
		return err
	}
	if tag.RowsAffected() == 0 {
		return errNotOpen
	}
	_, err = events.Publish(ctx, s.publisher, tx, e)
	return err
}

// expiry can safely run twice, so a plain return acknowledges it.
func (s *shop) expiry() subscriber.Config {
	return subscriber.Config{Queue: deadlines.Name, Handler: subscriber.JSON(func(ctx context.Context, m subscriber.Decoded[int64]) error {
		err := pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error { return s.conclude(ctx, tx, event{m.Value, "expired"}) })
		if errors.Is(err, errNotOpen) {
			return nil
		}
		return err
	})}
}

var warehouseSteps = map[string]string{"placed": "reserved", "paid": "shipped", "expired": "restocked"}

// warehouse must not ship twice, so it acknowledges in the transaction that does the work.
func (s *shop) warehouse() subscriber.Config {
	return subscriber.Config{Queue: events.Name, Handler: subscriber.JSON(func(ctx context.Context, m subscriber.Decoded[event]) error {
		step, known := warehouseSteps[m.Value.Status]
		if !known {
			return subscriber.Reject(errors.New("unknown status " + strconv.Quote(m.Value.Status)))
		}
		return pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, `INSERT INTO warehouse_steps (order_id, step) VALUES ($1, $2)`, m.Value.Order, step); err != nil {
				return err
			}
			return m.AckTx(ctx, tx)
		})
	})}
}

// describe returns the order as JSON.
func (s *shop) describe(ctx context.Context, order int64) (text string, err error) {
	err = s.pool.QueryRow(ctx, `
		SELECT json_build_object('id', id, 'item', item, 'status', status,
			'warehouse', ARRAY(SELECT step FROM warehouse_steps WHERE order_id = id ORDER BY n))::text
		FROM orders WHERE id = $1`, order).Scan(&text)
	return text, err
}
