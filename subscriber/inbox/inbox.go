// Package inbox gives a receiver exactly-once effects from at-least-once delivery.
// It records a message's id in the transaction that does the work, so a repeat finds
// the id if and only if that work has committed. The message may come from anywhere.
package inbox

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/internal/schema"
	"github.com/postern-outbox/postern/outbox"
)

// Config holds an inbox's settings. The zero value works.
type Config struct {
	// Schema is "postern" by default.
	Schema string
}

const (
	maxConsumerBytes = 255
	maxIDBytes       = 1024
	pruneBatch       = 5_000
)

// recordStatement waits on the primary key for a transaction that is recording the same id.
const recordStatement = `WITH recorded AS (
	INSERT INTO @schema@.inbox (consumer, message_id) VALUES ($1::text, $2::text) ON CONFLICT DO NOTHING RETURNING 1
) SELECT NOT EXISTS (SELECT FROM recorded)`

const cutoffStatement = `SELECT now() - $1::bigint * interval '1 microsecond'`

// pruneStatement walks inbox_age from where the last batch ended, past no dead entries.
const pruneStatement = `WITH pruned AS (
	DELETE FROM @schema@.inbox WHERE ctid = ANY (ARRAY(
		SELECT ctid FROM @schema@.inbox WHERE seen_at >= $1::timestamptz AND seen_at < $2::timestamptz
		ORDER BY seen_at LIMIT $3::integer FOR UPDATE SKIP LOCKED))
	RETURNING seen_at
) SELECT count(*), coalesce(max(seen_at), $2::timestamptz) FROM pruned`

// Inbox holds no connection and is safe for concurrent use.
type Inbox struct {
	record, prune string
}

// New checks cfg and does not connect.
func New(cfg Config) (*Inbox, error) {
	name, err := schema.Parse(cfg.Schema)
	if err != nil {
		return nil, fmt.Errorf("inbox config: %w", err)
	}
	return &Inbox{record: name.Render(recordStatement), prune: name.Render(pruneStatement)}, nil
}

// query runs a statement through either driver. It is nil if the caller's argument was.
type query func(ctx context.Context, statement string, args ...any) pgx.Row

var errNoDatabase = fmt.Errorf("inbox: %w: the transaction or pool is nil; pass one", outbox.ErrInvalid)

func viaPgx(db outbox.Querier) query {
	if db == nil {
		return nil
	}
	return db.QueryRow
}

func viaSQL(db outbox.SQLQuerier) query {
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

func (in *Inbox) recordWith(ctx context.Context, query query, consumer, messageID string) (seen bool, err error) {
	if query == nil {
		return false, errNoDatabase
	}
	if err := errors.Join(check("consumer's name", consumer, maxConsumerBytes), check("message id", messageID, maxIDBytes)); err != nil {
		return false, err
	}
	if err := query(ctx, in.record, consumer, messageID).Scan(&seen); err != nil {
		return false, failed("record", err)
	}
	return seen, nil
}

func check(what, value string, limit int) error {
	if value == "" || len(value) > limit || !utf8.ValidString(value) || strings.Contains(value, "\x00") {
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

func (in *Inbox) pruneWith(ctx context.Context, query query, age time.Duration) (total int64, err error) {
	if query == nil {
		return 0, errNoDatabase
	}
	if age <= 0 {
		return 0, fmt.Errorf("inbox: %w: an age of %v would forget everything; give a positive one", outbox.ErrInvalid, age)
	}
	var from, cutoff time.Time
	if err := query(ctx, cutoffStatement, age.Microseconds()).Scan(&cutoff); err != nil {
		return 0, failed("prune", err)
	}
	for pruned := int64(pruneBatch); pruned == pruneBatch; total += pruned {
		if err := query(ctx, in.prune, from, cutoff, pruneBatch).Scan(&pruned, &from); err != nil {
			return total, failed("prune", err)
		}
	}
	return total, nil
}

func failed(step string, err error) error {
	const undefinedTable = "42P01"
	var coded interface{ SQLState() string }
	if errors.As(err, &coded) && coded.SQLState() == undefinedTable {
		return fmt.Errorf("inbox: %s: the schema is not installed; run postern migrate up: %w", step, err)
	}
	return fmt.Errorf("inbox: %s: %w", step, err)
}
