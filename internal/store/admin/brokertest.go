package admin

import (
	"context"
	"time"

	"github.com/postern-outbox/postern/internal/schema"
)

// This file serves broker/brokertest. Its statements read whole queues, which are short in tests.

// skipAheadSQL runs under the lock of queue $1, taken at $2. If nothing is leased or
// ready, it moves every due time back by as much as makes the next timer due, or all
// retries if they come sooner. It returns whether anything is left to deliver.
const skipAheadSQL = `
WITH busy AS (
	SELECT FROM @schema@.messages m WHERE m.queue = $1::text AND (
		m.seq IN (SELECT unnest(l.seqs) FROM @schema@.leases l WHERE l.queue = $1::text)
		OR coalesce(m.due_at <= $2::timestamptz, true) AND NOT EXISTS (
			SELECT FROM @schema@.waiting_keys w WHERE w.queue = $1::text AND w.key = m.key AND w.due_at > $2::timestamptz))
	LIMIT 1
), future AS (
	SELECT due_at, returned_by IS NULL AS timer FROM @schema@.messages WHERE queue = $1::text AND due_at > $2::timestamptz
	UNION ALL
	SELECT due_at, false FROM @schema@.waiting_keys WHERE queue = $1::text AND due_at > $2::timestamptz AND isfinite(due_at)
), jump AS (
	SELECT make_interval(secs => extract(epoch FROM
		least(min(due_at) FILTER (WHERE timer), max(due_at) FILTER (WHERE NOT timer)) - $2::timestamptz)) AS span
	FROM future HAVING count(*) > 0 AND NOT EXISTS (SELECT FROM busy)
), timers AS (
	UPDATE @schema@.messages SET due_at = greatest(due_at - jump.span, $2::timestamptz)
	FROM jump WHERE queue = $1::text AND due_at > $2::timestamptz
), keys AS (
	UPDATE @schema@.waiting_keys SET due_at = greatest(due_at - jump.span, $2::timestamptz)
	FROM jump WHERE queue = $1::text AND due_at > $2::timestamptz AND isfinite(due_at)
)
SELECT EXISTS (SELECT FROM busy) OR EXISTS (SELECT FROM future), (SELECT @schema@._wake(ARRAY[$1::text], 'always') FROM jump)::text`

const lockQueueSQL = `SELECT @schema@._lock_queue($1::text)`

// SkipAhead makes the queue's next timer or retries due if it has nothing else to
// do, and reports whether anything is left to deliver.
func (db *DB) SkipAhead(ctx context.Context, queue string) (left bool, err error) {
	err = db.run(ctx, "BEGIN ISOLATION LEVEL READ COMMITTED;", func(tx transaction) error {
		var now time.Time
		if err := tx.queryRow(ctx, lockQueueSQL, queue).Scan(&now); err != nil {
			return err
		}
		return tx.queryRow(ctx, skipAheadSQL, queue, now).Scan(&left, nil)
	})
	return left, err
}

// publishedSQL finds the rows that are visible although their transaction is
// still running, which makes them this one's or a savepoint's. xmin has only the
// low 32 bits of an id.
const publishedSQL = `
SELECT convert_to(coalesce(json_agg(json_build_object(
	'Queue', queue, 'Payload', encode(payload, 'base64'), 'Subject', subject, 'Key', key, 'Headers', headers,
	'ID', id, 'DeliverAt', due_at, 'DedupKey', dedup_key) ORDER BY seq), '[]')::text, 'UTF8')
FROM @schema@.messages m, LATERAL (SELECT pg_current_xact_id()::text::bigint AS top) x,
	LATERAL (SELECT (m.xmin::text::bigint - x.top) & 4294967295 AS later) y
WHERE CASE WHEN y.later < 2147483648 THEN pg_xact_status((x.top + y.later)::text::xid8) = 'in progress' END`

// PublishedSQL returns the statement that lists what its own transaction has
// published, as the JSON of a slice of outbox.Message.
func PublishedSQL(name schema.Name) string { return name.Render(publishedSQL) }
