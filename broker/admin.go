package broker

import (
	"context"
	"errors"
	"fmt"

	"github.com/postern-outbox/postern/internal/limits"
	"github.com/postern-outbox/postern/migrations"
	"github.com/postern-outbox/postern/outbox"
)

func invalidf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", outbox.ErrInvalid, fmt.Sprintf(format, args...))
}

func checkQueue(queue string) error {
	if err := limits.CheckQueue("the queue", queue); err != nil {
		return invalidf("%v", err)
	}
	return nil
}

// explain names the step that failed, and puts the schema's state in place of a missing table.
func (b *Broker) explain(ctx context.Context, step string, err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, migrations.ErrNotMigrated) {
		if unready := migrations.Ready(ctx, b.pool, b.schema.String()); unready != nil {
			err = unready
		}
	}
	return fmt.Errorf("%s: %w", step, err)
}
