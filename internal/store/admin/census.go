package admin

import (
	"context"
	"math"

	"github.com/jackc/pgx/v5"
)

// A census counts queues by reading a bounded number of rows.
//
// It reads the head of each queue, which is all of a short one. Of a long one it
// also reads the tail, cuts what lies between into stretches of seq, and scales
// up a few rows from the middle of each. The planner's statistics would be
// cheaper, but they are stale whenever a backlog is growing.
type census struct {
	tx transaction
	// rows bounds each scan of a queue.
	rows int
	// leasedRows bounds the count of a queue's leased messages. Unless a statement
	// has timed out, it is far above what subscribers hold.
	leasedRows int
}

const (
	censusRows                 = 50_000 // shared by the queues
	minQueueRows, maxQueueRows = 100, 10_000
	sampleRows                 = 32 // per stretch
	rowsPerStretch             = 100
)

func newCensus(tx transaction, queues, statementRows int) census {
	return census{tx, max(min(censusRows/queues, maxQueueRows, statementRows), minQueueRows), max(2*statementRows, minQueueRows)}
}

// scan runs one of the statements, and returns a tally for each of the queues.
func (c census) scan(ctx context.Context, sql string, queues []string, args ...any) (map[string]*tally, error) {
	groups, err := pgx.CollectRows(c.tx.query(ctx, sql, append([]any{queues}, args...)...), pgx.RowToStructByPos[group])
	tallies := map[string]*tally{}
	for _, queue := range queues {
		tallies[queue] = &tally{counts: map[state]float64{}, exact: map[state]bool{}, first: math.MaxInt64}
	}
	for _, g := range groups {
		tallies[g.Queue].add(g)
	}
	return tallies, err
}

func (c census) count(ctx context.Context, from table, queues []string) (map[string]*tally, error) {
	tallies, err := c.scan(ctx, from.render(headSQL), queues, c.rows)
	if err != nil {
		return nil, err
	}
	var (
		long  []string
		heads []int64
	)
	for _, queue := range queues {
		if t := tallies[queue]; t.read == int64(c.rows) {
			long, heads = append(long, queue), append(heads, t.last)
		}
	}
	if len(long) == 0 {
		return tallies, nil
	}
	tailRows := c.rows / 10
	tails, err := c.scan(ctx, from.render(tailSQL), long, tailRows, heads)
	if err != nil {
		return nil, err
	}

	var middles []stretch
	for i, queue := range long {
		t, tail := tallies[queue], tails[queue]
		t.merge(tail)
		if t.sampled = tail.read == int64(tailRows); t.sampled {
			middles = append(middles, stretch{queue, heads[i] + 1, tail.first - 1})
		}
	}
	samples, err := c.sample(ctx, from, middles)
	for queue, sample := range samples {
		tallies[queue].merge(sample)
	}
	return tallies, err
}

// stretch is a range of seq in a queue, both ends included.
type stretch struct {
	Queue       string
	First, Last int64
}

// sample estimates what the stretches hold. A first cut finds where the rows
// are, so that long gaps get no samples.
func (c census) sample(ctx context.Context, from table, stretches []stretch) (map[string]*tally, error) {
	queues, firsts, lasts := c.cut(stretches)
	if len(queues) == 0 {
		return nil, nil
	}
	rows := c.tx.query(ctx, from.render(shrinkSQL+" WHERE s.first IS NOT NULL"), queues, firsts, lasts)
	occupied, err := pgx.CollectRows(rows, pgx.RowToStructByPos[stretch])
	if err != nil {
		return nil, err
	}
	queues, firsts, lasts = c.cut(occupied)
	return c.scan(ctx, from.render(sampleSQL), queues, firsts, lasts, sampleRows)
}

// cut divides each queue's stretches into its share of pieces, as parallel arrays.
func (c census) cut(stretches []stretch) (queues []string, firsts, lasts []int64) {
	spans := map[string]int64{}
	for _, s := range stretches {
		spans[s.Queue] += s.Last - s.First + 1
	}
	for _, s := range stretches {
		width := spans[s.Queue]/int64(c.rows/rowsPerStretch) + 1
		for first := s.First; first <= s.Last; first += width {
			queues, firsts, lasts = append(queues, s.Queue), append(firsts, first), append(lasts, min(first+width-1, s.Last))
		}
	}
	return queues, firsts, lasts
}

func (c census) countMessages(ctx context.Context, queues []string) (map[string]*tally, error) {
	tallies, err := c.count(ctx, messageTable, queues)
	if err != nil {
		return nil, err
	}
	var sampled []string
	for _, queue := range queues {
		if tallies[queue].sampled {
			sampled = append(sampled, queue)
		}
	}
	if len(sampled) == 0 {
		return tallies, nil
	}
	timers, err := c.scan(ctx, messageTable.render(timersSQL), sampled, c.rows)
	if err != nil {
		return nil, err
	}
	parked, err := c.scan(ctx, messageTable.render(parkedSQL), sampled, c.rows)
	if err != nil {
		return nil, err
	}
	leased, err := c.scan(ctx, messageTable.render(inLeasesSQL), sampled, c.leasedRows)
	if err != nil {
		return nil, err
	}
	returned, err := c.scan(ctx, messageTable.render(returnedSQL), sampled, c.rows/10)
	if err != nil {
		return nil, err
	}
	for _, queue := range sampled {
		t, timers, parked, leased := tallies[queue], timers[queue], parked[queue], leased[queue]
		for _, seen := range []*tally{timers, parked, leased, returned[queue]} {
			t.include(seen.ages)
		}
		allTimers, allParked := timers.read < int64(c.rows), parked.read < int64(c.rows)
		t.refine(stateLeased, leased.counts[stateLeased], leased.read < int64(c.leasedRows))
		t.refine(stateScheduled, timers.counts[stateScheduled], allTimers)
		t.refine(stateBlocked, parked.counts[stateBlocked], allParked)
		t.refine(stateRetrying, timers.counts[stateRetrying]+parked.counts[stateRetrying], allTimers && allParked)
	}
	return tallies, nil
}
