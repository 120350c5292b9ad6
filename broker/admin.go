package broker

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/postern-outbox/postern/internal/admintx"
	"github.com/postern-outbox/postern/internal/limits"
	"github.com/postern-outbox/postern/migrations"
	"github.com/postern-outbox/postern/outbox"
)

// adminBatch bounds the rows that one administrative transaction touches. Those
// that take the queue's turn hold up its subscribers for that long.
const adminBatch = 1000

func invalidf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", outbox.ErrInvalid, fmt.Sprintf(format, args...))
}

func checkQueue(queue string) error {
	if err := limits.CheckQueue("the queue", queue); err != nil {
		return invalidf("%v", err)
	}
	return nil
}

func (b *Broker) read(ctx context.Context, step string, f func(admintx.Tx) error) error {
	return b.explain(ctx, step, admintx.DB{Pool: b.pool, Schema: b.schema}.Read(ctx, f))
}

func (b *Broker) write(ctx context.Context, step string, f func(admintx.Tx) error) error {
	return b.explain(ctx, step, admintx.DB{Pool: b.pool, Schema: b.schema}.Write(ctx, f))
}

// explain names the step that failed, and puts the remedy in place of a missing table.
func (b *Broker) explain(ctx context.Context, step string, err error) error {
	if err == nil {
		return nil
	}
	const undefinedSchema, undefinedTable, undefinedFunction = "3F000", "42P01", "42883"
	if e, ok := errors.AsType[*pgconn.PgError](err); ok && (e.Code == undefinedSchema || e.Code == undefinedTable || e.Code == undefinedFunction) {
		if unready := migrations.Ready(ctx, b.pool, b.schema.String()); unready != nil {
			err = unready
		}
	}
	return fmt.Errorf("%s: %w", step, err)
}
