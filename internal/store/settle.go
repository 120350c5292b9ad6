package store

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// Ack deletes messages and returns the seqs that it deleted. seqs is sorted and
// has no repeats, and tokens is parallel to it.
func (q *Queue) Ack(ctx context.Context, seqs, tokens []int64, durable bool) (deleted []int64, err error) {
	if err := q.db.send(ctx, call{sql: q.sql.ack, args: []any{q.name, seqs, tokens, durable}, scan: into(&deleted)}); err != nil {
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
	var (
		tokens, seqs, delays []int64
		fates, errs          []string
	)
	for _, r := range returns {
		seqs, errs = append(seqs, r.Seqs...), append(errs, r.Errors...)
		for i := range r.Seqs {
			tokens, fates, delays = append(tokens, r.Token), append(fates, string(r.Fates[i])), append(delays, r.Delays[i].Microseconds())
		}
	}
	var results []Returned
	err := q.db.send(ctx, begin, call{sql: q.sql.giveBack, args: []any{q.name, tokens, seqs, fates, delays, errs}, scan: func(rows pgx.Rows) error {
		var r Returned
		err := rows.Scan(&r.LeaseGone, &r.Moved, &r.Locked)
		results = append(results, r)
		return err
	}}, commit)
	if err != nil {
		return nil, fmt.Errorf("store retries and dead letters: %w", err)
	}
	return results, nil
}

// Renew extends leases and returns the tokens of those that still exist. running, if
// set, lists the possible poison messages that are about to run.
func (q *Queue) Renew(ctx context.Context, tokens []int64, lease time.Duration, running []int64) (live []int64, err error) {
	if err := q.db.send(ctx, call{sql: q.sql.renew, args: []any{tokens, lease.Microseconds(), running}, scan: into(&live)}); err != nil {
		return nil, fmt.Errorf("renew leases: %w", err)
	}
	return live, nil
}

// End removes leases that have nothing left, as the next claim would have.
func (q *Queue) End(ctx context.Context, tokens []int64) error {
	if err := q.db.send(ctx, call{sql: q.sql.end, args: []any{q.name, tokens}}); err != nil {
		return fmt.Errorf("end leases: %w", err)
	}
	return nil
}

// Release gives back a whole lease, none of whose messages is in a handler.
func (q *Queue) Release(ctx context.Context, token int64) error {
	if err := q.db.send(ctx, begin, call{sql: q.sql.release, args: []any{q.name, token}}, commit); err != nil {
		return fmt.Errorf("give back a lease: %w", err)
	}
	return nil
}
