// Package inboxsql makes the inbox's database calls. It stands apart from the rest
// of the store so that a program with only an inbox links no pool and no migrations.
package inboxsql

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/internal/schema"
)

const pruneBatch = 5_000

// recordSQL waits on the primary key for a transaction that is recording the same id.
// It takes text as bytes, because the session's client_encoding is the caller's to choose.
const recordSQL = `WITH recorded AS (
	INSERT INTO @schema@.inbox (consumer, message_id)
	VALUES (convert_from($1::bytea, 'UTF8'), convert_from($2::bytea, 'UTF8')) ON CONFLICT DO NOTHING RETURNING 1
) SELECT NOT EXISTS (SELECT FROM recorded)`

const cutoffSQL = `SELECT now() - $1::bigint * interval '1 microsecond'`

// pruneSQL walks inbox_age from where the last batch ended, past no dead entries.
const pruneSQL = `WITH pruned AS (
	DELETE FROM @schema@.inbox WHERE ctid = ANY (ARRAY(
		SELECT ctid FROM @schema@.inbox WHERE seen_at >= $1::timestamptz AND seen_at < $2::timestamptz
		ORDER BY seen_at LIMIT $3::integer FOR UPDATE SKIP LOCKED))
	RETURNING seen_at
) SELECT count(*), coalesce(max(seen_at), $2::timestamptz) FROM pruned`

// Query runs a statement on the caller's transaction or pool, through either driver.
type Query func(ctx context.Context, statement string, args ...any) pgx.Row

// Table is the inbox table of one schema.
type Table struct{ record, prune string }

// New does not connect.
func New(name schema.Name) Table { return Table{name.Render(recordSQL), name.Render(pruneSQL)} }

// Record notes a message, and reports whether it was noted before.
func (t Table) Record(ctx context.Context, query Query, consumer, messageID string) (seen bool, err error) {
	err = query(ctx, t.record, []byte(consumer), []byte(messageID)).Scan(&seen)
	return seen, err
}

// Prune deletes the records older than age, a batch per statement. The count holds after an error too.
func (t Table) Prune(ctx context.Context, query Query, age time.Duration) (total int64, err error) {
	var from, cutoff time.Time
	if err := query(ctx, cutoffSQL, age.Microseconds()).Scan(&cutoff); err != nil {
		return 0, err
	}
	for pruned := int64(pruneBatch); pruned == pruneBatch; total += pruned {
		if err := query(ctx, t.prune, from, cutoff, pruneBatch).Scan(&pruned, &from); err != nil {
			return total, err
		}
	}
	return total, nil
}
