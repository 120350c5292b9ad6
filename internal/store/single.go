package store

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

const (
	// singleRun bounds the single-message claims in a row, as only a full one moves the cursor and removes ended leases.
	singleRun = 16
	// maxSingleMisses leaves one try in 32 wake-ups.
	maxSingleMisses = 5
)

// singleOdds keeps a queue whose messages seldom come alone from paying for two
// claims: after n misses in a row, it skips 2^(n-1) - 1 wake-ups.
type singleOdds struct{ misses, skips int }

func (o *singleOdds) worthTrying() bool {
	o.skips--
	return o.skips < 0
}

func (o *singleOdds) record(found bool) {
	if found {
		*o = singleOdds{}
		return
	}
	o.skips = 1<<o.misses - 1
	o.misses = min(o.misses+1, maxSingleMisses)
}

// claimSingle is the claim that _lease_one explains. It leases one message or none.
func (q *Queue) claimSingle(ctx context.Context, req Request) (Claimed, error) {
	ctx, cancel := context.WithTimeout(ctx, req.Timeout)
	defer cancel()
	var (
		claimed Claimed
		nextDue pgtype.Int8
		far     bool
	)
	err := q.db.send(ctx, begin, call{
		sql:  q.sql.leaseOne,
		args: []any{q.name, q.cursor, req.Token, req.Lease.Microseconds(), req.Ended},
		scan: func(rows pgx.Rows) error {
			row, err := newRowReader(&nextDue, &far).read(rows)
			claimed = Claimed{Rows: []Row{row}, Single: true, More: far || len(req.Ended) >= singleRun, NextDue: fromNow(nextDue)}
			return err
		},
	}, commit)
	q.singleOdds.record(claimed.Rows != nil)
	return claimed, err
}
