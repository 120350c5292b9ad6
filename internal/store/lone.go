package store

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"
)

const (
	// loneRun bounds the lone claims in a row, as only a full one moves the cursor and removes ended leases.
	loneRun = 16
	// maxLoneMisses leaves one try in 32 wake-ups.
	maxLoneMisses = 5
)

// loneOdds keeps a queue whose messages seldom come alone from paying for two
// claims: after n misses in a row, it skips 2^(n-1) - 1 wake-ups.
type loneOdds struct{ misses, skips int }

func (o *loneOdds) worthTrying() bool {
	o.skips--
	return o.skips < 0
}

func (o *loneOdds) record(found bool) {
	if found {
		*o = loneOdds{}
		return
	}
	o.skips = 1<<o.misses - 1
	o.misses = min(o.misses+1, maxLoneMisses)
}

// claimLone is the claim that _claim_lone explains. It leases one message or none.
func (q *Queue) claimLone(ctx context.Context, req Request) (Claimed, error) {
	var batch pgconn.Batch
	batch.ExecParams(beginSQL, nil, nil, nil, nil)
	batch.ExecParams(q.sql.claimLone, [][]byte{
		q.name, q.cursor.param(), intParam(req.Token), intParam(req.Lease.Microseconds()), intsParam(req.Ended),
	}, nil, nil, []int16{binaryFormat})
	batch.ExecParams(commitSQL, nil, nil, nil, nil)

	claimed := Claimed{Lone: true}
	err := q.db.run(ctx, &batch, func(statement int, rows *pgconn.ResultReader) error {
		if statement != 1 || !rows.NextRow() {
			return nil
		}
		values := rows.Values()
		row, err := decodeRow(values)
		if err != nil || len(values) < 12 {
			return errMalformedMessage
		}
		due, far := values[10], slices.Equal(values[11], []byte{1})
		claimed.Rows, claimed.More = []Row{row}, far || len(req.Ended) >= loneRun
		if len(due) == 8 {
			claimed.NextDue = fromNow(int64(binary.BigEndian.Uint64(due)))
		}
		return nil
	})
	if err != nil {
		return Claimed{}, fmt.Errorf("lease messages: %w", err)
	}
	q.loneOdds.record(claimed.Rows != nil)
	return claimed, nil
}
