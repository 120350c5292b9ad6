// Package inbox gives a receiver exactly-once effects from at-least-once delivery.
// It records a message's id in the transaction that does the work, so a repeat finds
// the id if and only if that work has committed. The message may come from anywhere.
package inbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/internal/limits"
	"github.com/postern-outbox/postern/internal/schema"
	"github.com/postern-outbox/postern/internal/store/inboxsql"
	"github.com/postern-outbox/postern/outbox"
)

// Config holds an inbox's settings. The zero value works.
type Config struct {
	// Schema is "postern" by default.
	Schema string
}

// Inbox holds no connection and is safe for concurrent use.
type Inbox struct {
	table inboxsql.Table
}

// New checks cfg and does not connect.
func New(cfg Config) (*Inbox, error) {
	name, err := schema.Parse(cfg.Schema)
	if err != nil {
		return nil, fmt.Errorf("inbox config: %w", err)
	}
	return &Inbox{table: inboxsql.New(name)}, nil
}

var errNoDatabase = fmt.Errorf("inbox: %w: the transaction or pool is nil; pass one", outbox.ErrInvalid)

// viaPgx and viaSQL return nil if the caller's argument is.
func viaPgx(db outbox.Querier) inboxsql.Query {
	if db == nil {
		return nil
	}
	return db.QueryRow
}

func viaSQL(db outbox.SQLQuerier) inboxsql.Query {
	if db == nil {
		return nil
	}
	return func(ctx context.Context, statement string, args ...any) pgx.Row {
		return db.QueryRowContext(ctx, statement, args...)
	}
}

// Record notes in tx that consumer has handled the message, and reports whether it
// had before. Call it first: if another transaction is recording the same message,
// it waits for that one to end.
//
// An error that wraps [outbox.ErrInvalid] leaves tx usable.
func (in *Inbox) Record(ctx context.Context, tx outbox.Querier, consumer, messageID string) (seen bool, err error) {
	return in.recordWith(ctx, viaPgx(tx), consumer, messageID)
}

// RecordSQL is [Inbox.Record] for database/sql.
func (in *Inbox) RecordSQL(ctx context.Context, tx outbox.SQLQuerier, consumer, messageID string) (seen bool, err error) {
	return in.recordWith(ctx, viaSQL(tx), consumer, messageID)
}

func (in *Inbox) recordWith(ctx context.Context, query inboxsql.Query, consumer, messageID string) (seen bool, err error) {
	if query == nil {
		return false, errNoDatabase
	}
	if err := errors.Join(check("consumer's name", consumer, limits.NameBytes), check("message id", messageID, limits.KeyBytes)); err != nil {
		return false, err
	}
	if seen, err = in.table.Record(ctx, query, consumer, messageID); err != nil {
		return false, failed("record", err)
	}
	return seen, nil
}

func check(what, value string, limit int) error {
	if value == "" || len(value) > limit || !limits.IsText(value) {
		return fmt.Errorf("inbox: %w: the %s must be 1 to %d bytes of UTF-8 without NUL", outbox.ErrInvalid, what, limit)
	}
	return nil
}

// Prune forgets what any consumer recorded longer ago than age, and returns how
// many records that was. Choose an age beyond the latest repeat, redrives included.
// Given a pool, it commits 5,000 records at a time.
func (in *Inbox) Prune(ctx context.Context, db outbox.Querier, age time.Duration) (int64, error) {
	return in.pruneWith(ctx, viaPgx(db), age)
}

// PruneSQL is [Inbox.Prune] for database/sql.
func (in *Inbox) PruneSQL(ctx context.Context, db outbox.SQLQuerier, age time.Duration) (int64, error) {
	return in.pruneWith(ctx, viaSQL(db), age)
}

func (in *Inbox) pruneWith(ctx context.Context, query inboxsql.Query, age time.Duration) (total int64, err error) {
	if query == nil {
		return 0, errNoDatabase
	}
	if age <= 0 {
		return 0, fmt.Errorf("inbox: %w: an age of %v would forget everything; give a positive one", outbox.ErrInvalid, age)
	}
	if total, err = in.table.Prune(ctx, query, age); err != nil {
		return total, failed("prune", err)
	}
	return total, nil
}

func failed(step string, err error) error {
	var coded interface{ SQLState() string }
	if errors.As(err, &coded) && coded.SQLState() == pgerrcode.UndefinedTable {
		return fmt.Errorf("inbox: %s: the schema is not installed; run postern migrate up: %w", step, err)
	}
	return fmt.Errorf("inbox: %s: %w", step, err)
}
