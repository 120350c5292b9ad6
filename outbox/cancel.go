package outbox

import (
	"cmp"
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/internal/limits"
)

// CancelResult is what [Publisher.Cancel] found.
type CancelResult string

const (
	// Cancelled means that the message is gone once the transaction commits.
	Cancelled CancelResult = "cancelled"
	// Leased means that a subscriber has the message, or one of its copies, which stays.
	Leased CancelResult = "leased"
	// NotFound means that it was delivered, dead-lettered, cancelled or never published.
	NotFound CancelResult = "not_found"
)

// cancelStatement takes text as bytes, as publishUTF8Statement does.
const cancelStatement = `SELECT @schema@.cancel(convert_from($1::bytea, 'UTF8'), convert_from($2::bytea, 'UTF8'))`

// Cancel removes the message with this deduplication key from queue and from the
// queues bound to it, in tx. Errors are as for [Publisher.Publish].
func (p *Publisher) Cancel(ctx context.Context, tx Querier, queue, dedupKey string) (CancelResult, error) {
	if err := checkCancel(tx == nil, queue, dedupKey); err != nil {
		return "", err
	}
	return p.cancelResult(tx.QueryRow(ctx, p.cancelStatement, []byte(queue), []byte(dedupKey)))
}

// CancelSQL is [Publisher.Cancel] for database/sql.
func (p *Publisher) CancelSQL(ctx context.Context, tx SQLQuerier, queue, dedupKey string) (CancelResult, error) {
	if err := checkCancel(tx == nil, queue, dedupKey); err != nil {
		return "", err
	}
	return p.cancelResult(tx.QueryRowContext(ctx, p.cancelStatement, []byte(queue), []byte(dedupKey)))
}

func checkCancel(noTransaction bool, queue, dedupKey string) error {
	switch err := cmp.Or(limits.CheckQueue("Queue", queue), limits.CheckText("DedupKey", dedupKey, limits.KeyBytes)); {
	case err != nil:
		return fmt.Errorf("outbox: cancel: %w: %v", ErrInvalid, err)
	case dedupKey == "":
		return fmt.Errorf("outbox: cancel: %w: the deduplication key is empty; give the one the message was published with", ErrInvalid)
	case noTransaction:
		return errNoTransaction
	}
	return nil
}

func (p *Publisher) cancelResult(row pgx.Row) (CancelResult, error) {
	var result string
	if err := row.Scan(&result); err != nil {
		return "", p.failed("cancel", err)
	}
	return CancelResult(result), nil
}
