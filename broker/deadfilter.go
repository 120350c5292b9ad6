package broker

import (
	"context"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/internal/admintx"
)

// DeadFilter selects dead letters. One must match every field that is set, so
// the zero filter matches all of them.
type DeadFilter struct {
	Queue string
	// IDs are message ids, 10,000 at most. Nil matches any id, and an empty list none.
	IDs []string
	// OlderThan and NewerThan bound the time since the message died, by the database's clock.
	OlderThan, NewerThan time.Duration
	// ErrorContains is plain text to find in the error, in any case.
	ErrorContains string
	// After skips to behind the dead letter with this [DeadLetter.Cursor].
	After string
}

const maxFilterIDs = 10_000

// A scan reads a bounded window of rows and says which of them match, so that a
// filter that matches little still makes short statements.
const (
	deadColumnsSQL = `SELECT d.queue, d.seq, octet_length(d.payload),
			d.died_at <= $4::timestamptz AND d.died_at >= $5::timestamptz AND strpos(lower(d.error), lower($6::text)) > 0
		FROM @schema@.dead_letters d `
	scanAllDeadSQL   = deadColumnsSQL + `WHERE (d.queue, d.seq) > ($1::text, $2::bigint) ORDER BY d.queue, d.seq LIMIT $3::integer`
	scanQueueDeadSQL = deadColumnsSQL + `WHERE d.queue = $1::text AND d.seq > $2::bigint ORDER BY d.seq LIMIT $3::integer`
	// The concatenation leaves the planner only the index on id.
	scanDeadByIDSQL = deadColumnsSQL + `WHERE d.id = ANY ($7::text[]) AND $8::text IN ('', d.queue || '')
		AND (d.queue || '', d.seq) > ($1::text, $2::bigint) ORDER BY d.queue || '', d.seq LIMIT $3::integer`
)

// deadPosition is a place in the order of the dead letters.
type deadPosition struct {
	queue string
	seq   int64
}

func (p deadPosition) String() string { return strconv.FormatInt(p.seq, 36) + "." + p.queue }

// start checks the filter and returns where its scan begins.
func (f DeadFilter) start() (deadPosition, error) {
	at := deadPosition{queue: f.Queue}
	if f.Queue != "" {
		if err := checkQueue(f.Queue); err != nil {
			return at, err
		}
	}
	if f.OlderThan < 0 || f.NewerThan < 0 {
		return at, invalidf("an age is negative; give the time since the message died")
	}
	if len(f.IDs) > maxFilterIDs {
		return at, invalidf("the filter has %d ids; the limit is %d", len(f.IDs), maxFilterIDs)
	}
	for _, text := range append([]string{f.ErrorContains, f.After}, f.IDs...) {
		if !utf8.ValidString(text) || strings.Contains(text, "\x00") {
			return at, invalidf("the filter holds NUL or invalid UTF-8, which no dead letter does; remove it")
		}
	}
	if f.After == "" {
		return at, nil
	}
	digits, queue, _ := strings.Cut(f.After, ".")
	seq, err := strconv.ParseInt(digits, 36, 64)
	if err != nil || queue == "" || f.Queue != "" && queue != f.Queue {
		return at, invalidf("the cursor does not belong to this listing; start again without it")
	}
	return deadPosition{queue, seq}, nil
}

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
func (b *Broker) scanDead(ctx context.Context, f DeadFilter, limits batchLimits, visit func(queue string, seqs []int64) error) error {
	at, err := f.start()
	if err != nil {
		return err
	}
	var began time.Time
	for {
		var rows []deadRow
		err := b.read(ctx, "find dead letters", func(tx admintx.Tx) (err error) {
			if began.IsZero() {
				if err := tx.QueryRow(ctx, "SELECT now()").Scan(&began); err != nil {
					return err
				}
			}
			rows, err = f.window(ctx, tx, at, began)
			return err
		})
		if err != nil {
			return err
		}
		if err := visitMatches(rows, limits, visit); err != nil || len(rows) < adminBatch {
			return err
		}
		last := rows[len(rows)-1]
		at = deadPosition{last.Queue, last.Seq}
	}
}

func (f DeadFilter) window(ctx context.Context, tx admintx.Tx, after deadPosition, now time.Time) ([]deadRow, error) {
	earliest := time.Unix(0, 0)
	if f.NewerThan > 0 {
		earliest = now.Add(-f.NewerThan)
	}
	sql, args := scanAllDeadSQL, []any{after.queue, after.seq, adminBatch, now.Add(-f.OlderThan), earliest, f.ErrorContains}
	switch {
	case f.IDs != nil:
		sql, args = scanDeadByIDSQL, append(args, f.IDs, f.Queue)
	case f.Queue != "":
		sql = scanQueueDeadSQL
	}
	return pgx.CollectRows(tx.Query(ctx, sql, args...), pgx.RowToStructByPos[deadRow])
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
