package store

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// Ack deletes messages and returns the seqs that it deleted. seqs is sorted and
// has no repeats, and tokens is parallel to it.
func (q *Queue) Ack(ctx context.Context, seqs, tokens []int64, durable bool) (deleted []int64, err error) {
	params := [][]byte{q.name, intsParam(seqs), intsParam(tokens), boolParam(durable)}
	if err := q.query(ctx, q.sql.ack, params, func(f *fields) { deleted = f.ints() }); err != nil {
		return nil, fmt.Errorf("delete finished messages: %w", err)
	}
	return deleted, nil
}

// Fate is where a message goes when it leaves its lease without success.
type Fate string

// The fates that _return explains.
const (
	Release  Fate = "release"
	Postpone Fate = "postpone"
	Retry    Fate = "retry"
	Dead     Fate = "dead"
	Hold     Fate = "hold"
)

// Return takes messages out of one lease. Its slices are parallel and sorted by seq.
type Return struct {
	Token  int64
	Seqs   []int64
	Fates  []Fate
	Delays []time.Duration
	// Errors holds the empty string where the last error stays.
	Errors []string
}

// Returned is the result of a [Return].
type Returned struct {
	LeaseGone bool
	// Locked rows are still in the lease. A row in neither list has left it already.
	Moved, Locked []int64
}

// giveBack is one try at [Queue.Return].
func (q *Queue) giveBack(ctx context.Context, returns []Return) ([]Returned, error) {
	var batch pgconn.Batch
	batch.ExecParams(beginSQL, nil, nil, nil, nil)
	for _, r := range returns {
		batch.ExecParams(q.sql.giveBack, [][]byte{
			q.name, intParam(r.Token), intsParam(r.Seqs),
			arrayParam(r.Fates, func(out []byte, f Fate) []byte { return append(out, f...) }),
			arrayParam(r.Delays, func(out []byte, d time.Duration) []byte { return appendInt(out, d.Microseconds()) }),
			arrayParam(r.Errors, appendText),
		}, nil, nil, nil)
	}
	batch.ExecParams(commitSQL, nil, nil, nil, nil)

	results := make([]Returned, len(returns))
	err := q.db.run(ctx, &batch, func(statement int, rows *pgconn.ResultReader) error {
		if statement == 0 || statement > len(returns) {
			return nil
		}
		f := firstRow(rows)
		results[statement-1] = Returned{LeaseGone: f.bool(), Moved: f.ints(), Locked: f.ints()}
		return f.err
	})
	if err != nil {
		return nil, fmt.Errorf("store retries and dead letters: %w", err)
	}
	return results, nil
}

// Renew extends leases and returns the tokens of those that still exist. Any
// suspects are the seqs that take the blame if they expire.
func (q *Queue) Renew(ctx context.Context, tokens []int64, lease time.Duration, suspects []int64) (live []int64, err error) {
	params := [][]byte{intsParam(tokens), intParam(lease.Microseconds()), nil}
	if suspects != nil {
		params[2] = intsParam(suspects)
	}
	if err := q.query(ctx, q.sql.renew, params, func(f *fields) { live = f.ints() }); err != nil {
		return nil, fmt.Errorf("renew leases: %w", err)
	}
	return live, nil
}

// End removes leases that have nothing left, as the next claim would have.
func (q *Queue) End(ctx context.Context, tokens []int64) error {
	if err := q.query(ctx, q.sql.end, [][]byte{q.name, intsParam(tokens)}, func(*fields) {}); err != nil {
		return fmt.Errorf("end leases: %w", err)
	}
	return nil
}
