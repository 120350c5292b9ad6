package admin

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// DeadFilter selects dead letters, as broker.DeadFilter documents.
type DeadFilter struct {
	Queue                string
	IDs                  []string
	OlderThan, NewerThan time.Duration
	ErrorContains        string
	After                DeadPosition
}

// DeadPosition is a place in the order of the dead letters.
type DeadPosition struct {
	Queue string
	Seq   int64
}

// A scan reads a bounded window of rows and says which of them match, so that a
// filter that matches little still makes short statements. It takes no lock, and
// walks the primary key unless the filter has ids.
const (
	deadColumnsSQL = `SELECT d.queue, d.seq, octet_length(d.payload),
			d.died_at <= $4::timestamptz AND d.died_at >= $5::timestamptz AND ($6::text = '' OR strpos(lower(d.error), lower($6::text)) > 0)
		FROM @schema@.dead_letters d `
	scanAllDeadSQL   = deadColumnsSQL + `WHERE (d.queue, d.seq) > ($1::text, $2::bigint) ORDER BY d.queue, d.seq LIMIT $3::integer`
	scanQueueDeadSQL = deadColumnsSQL + `WHERE d.queue = $1::text AND d.seq > $2::bigint ORDER BY d.seq LIMIT $3::integer`
	// The concatenation leaves the planner only the index on id.
	scanDeadByIDSQL = deadColumnsSQL + `WHERE d.id = ANY ($7::text[]) AND $8::text IN ('', d.queue || '')
		AND (d.queue || '', d.seq) > ($1::text, $2::bigint) ORDER BY d.queue || '', d.seq LIMIT $3::integer`
)

// batchLimits bounds a batch. Zero bytes means no bound on the payloads.
type batchLimits struct{ count, bytes int }

// deadRow is a scanned dead letter.
type deadRow struct {
	Queue   string
	Seq     int64
	Bytes   int
	Matches bool
}

// scanDead calls visit with batches of the matching dead letters, each from one
// queue, outside any transaction. Those that die after it began do not match.
// A batch whose visit times out comes again in smaller parts.
func (db *DB) scanDead(ctx context.Context, f DeadFilter, limits batchLimits, visit func(queue string, seqs []int64) error) error {
	if err := db.requireVisible(ctx, f.Queue); err != nil {
		return err
	}
	at := DeadPosition{cmp.Or(f.Queue, f.After.Queue), f.After.Seq}
	began, err := value[time.Time](ctx, db.read, `SELECT now()`)
	if err != nil {
		return err
	}
	var scanning, visiting steps
	for {
		var (
			rows []deadRow
			more bool
		)
		err := scanning.do(ctx, batchRows, func(size int) error {
			return db.read(ctx, func(tx transaction) (err error) {
				rows, err = f.window(ctx, tx, at, size, began)
				more = len(rows) == size
				return err
			})
		})
		if err != nil {
			return err
		}
		err = visitMatches(rows, limits, func(queue string, seqs []int64) error {
			return visiting.each(ctx, seqs, func(part []int64) error { return visit(queue, part) })
		})
		if err != nil || !more {
			return err
		}
		last := rows[len(rows)-1]
		at = DeadPosition{last.Queue, last.Seq}
	}
}

func (f DeadFilter) window(ctx context.Context, tx transaction, after DeadPosition, size int, now time.Time) ([]deadRow, error) {
	earliest := time.Unix(0, 0)
	if f.NewerThan > 0 {
		earliest = now.Add(-f.NewerThan)
	}
	sql, args := scanAllDeadSQL, []any{after.Queue, after.Seq, size, now.Add(-f.OlderThan), earliest, f.ErrorContains}
	switch {
	case f.IDs != nil:
		sql, args = scanDeadByIDSQL, append(args, f.IDs, f.Queue)
	case f.Queue != "":
		sql = scanQueueDeadSQL
	}
	return pgx.CollectRows(tx.query(ctx, sql, args...), pgx.RowToStructByPos[deadRow])
}

func visitMatches(rows []deadRow, limits batchLimits, visit func(queue string, seqs []int64) error) error {
	var (
		queue string
		seqs  []int64
		bytes int
	)
	for _, row := range rows {
		if !row.Matches {
			continue
		}
		full := len(seqs) == limits.count || limits.bytes > 0 && bytes+row.Bytes > limits.bytes
		if len(seqs) > 0 && (full || row.Queue != queue) {
			if err := visit(queue, seqs); err != nil {
				return err
			}
			seqs, bytes = nil, 0
		}
		queue, seqs, bytes = row.Queue, append(seqs, row.Seq), bytes+row.Bytes
	}
	if len(seqs) == 0 {
		return nil
	}
	return visit(queue, seqs)
}
