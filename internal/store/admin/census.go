package admin

import (
	"context"
	"math"
	"strings"
	"time"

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

type state string

const (
	stateReady     state = "ready"
	stateLeased    state = "leased"
	stateScheduled state = "scheduled"
	stateRetrying  state = "retrying"
	stateBlocked   state = "blocked"
	stateDead      state = "dead"
)

// table says how to classify the row m of a table with the primary key (queue, seq).
type table struct{ name, state, since string }

// leasedSQL is every seq in a live lease of the queues $1. Some are deleted already.
const leasedSQL = `SELECT unnest(l.seqs) FROM @schema@.leases l WHERE l.queue = ANY ($1::text[]) AND l.expires_at > now()`

var (
	messageTable = table{
		name: "messages",
		state: `CASE
			WHEN m.seq IN (` + leasedSQL + `) THEN 'leased'
			WHEN m.due_at > now() THEN CASE WHEN m.attempts > 0 THEN 'retrying' ELSE 'scheduled' END
			WHEN m.parked AND (SELECT w.due_at > now() FROM @schema@.waiting_keys w WHERE w.key = m.key AND w.queue || '' = m.queue)
				THEN CASE WHEN m.attempts > 0 THEN 'retrying' ELSE 'blocked' END
			ELSE 'ready' END`,
		// A release sets due_at too, and must not make a stuck message look young.
		since: `CASE WHEN m.returned_by IS NULL THEN coalesce(m.due_at, m.created_at) ELSE m.created_at END`,
	}
	deadTable = table{name: "dead_letters", state: `'dead'`, since: `m.died_at`}
)

func (t table) render(sql string) string {
	return strings.NewReplacer("@table@", "@schema@."+t.name, "@state@", t.state, "@since@", t.since).Replace(sql)
}

// These statements return the columns of a group. They take no lock, and walk the
// primary key unless they say otherwise.
const (
	groupSQL = `SELECT r.state, count(*) AS n, min(r.seq) AS first, max(r.seq) AS last,
		extract(epoch FROM now() - min(r.since))::float8 AS age`
	rowSQL = `SELECT m.seq, @state@ AS state, @since@ AS since FROM @table@ m`

	headSQL = `SELECT q.queue, g.*, 1::float8 FROM unnest($1::text[]) AS q(queue), LATERAL (` + groupSQL + ` FROM (
		` + rowSQL + ` WHERE m.queue = q.queue ORDER BY m.seq LIMIT $2::integer) r GROUP BY r.state) g`
	tailSQL = `SELECT q.queue, g.*, 1::float8 FROM unnest($1::text[], $3::bigint[]) AS q(queue, after), LATERAL (` + groupSQL + ` FROM (
		` + rowSQL + ` WHERE m.queue = q.queue AND m.seq > q.after ORDER BY m.seq DESC LIMIT $2::integer) r GROUP BY r.state) g`
	// shrinkSQL narrows each stretch to the rows that it holds.
	shrinkSQL = `SELECT q.queue, s.first, s.last FROM unnest($1::text[], $2::bigint[], $3::bigint[]) AS q(queue, first, last), LATERAL (SELECT
			(SELECT m.seq FROM @table@ m WHERE m.queue = q.queue AND m.seq BETWEEN q.first AND q.last ORDER BY m.seq LIMIT 1) AS first,
			(SELECT m.seq FROM @table@ m WHERE m.queue = q.queue AND m.seq BETWEEN q.first AND q.last ORDER BY m.seq DESC LIMIT 1) AS last
			OFFSET 0) s`
	sampleSQL = `SELECT s.queue, g.*, (s.last - s.first + 1)::float8 / (max(g.last) OVER (PARTITION BY s.first, s.queue) - (s.first + s.last) / 2 + 1)
		FROM (` + shrinkSQL + `) s, LATERAL (` + groupSQL + ` FROM (` + rowSQL + `
			WHERE m.queue = s.queue AND m.seq BETWEEN (s.first + s.last) / 2 AND s.last ORDER BY m.seq LIMIT $4::integer
		) r GROUP BY r.state) g`

	// The states other than ready have indexes of their own, and are often few enough to count.
	timersSQL = `SELECT q.queue, g.*, 1::float8 FROM unnest($1::text[]) AS q(queue), LATERAL (` + groupSQL + ` FROM (
		` + rowSQL + ` WHERE m.queue = q.queue AND m.due_at > now() ORDER BY m.due_at LIMIT $2::integer) r GROUP BY r.state) g`
	parkedSQL = `SELECT q.queue, g.*, 1::float8 FROM unnest($1::text[]) AS q(queue), LATERAL (` + groupSQL + ` FROM (
		` + rowSQL + ` WHERE m.queue = q.queue AND m.parked ORDER BY m.key, m.seq LIMIT $2::integer) r GROUP BY r.state) g`
	inLeasesSQL = `SELECT q.queue, g.*, 1::float8 FROM unnest($1::text[]) AS q(queue), LATERAL (` + groupSQL + ` FROM (
		SELECT m.seq, 'leased' AS state, m.created_at AS since FROM @schema@.leases l, @schema@._rows(q.queue, l.seqs) m
		WHERE l.queue = q.queue AND l.expires_at > now() LIMIT $2::integer
		) r GROUP BY r.state) g`
)

// group is the rows in one state that one scan found in a queue.
type group struct {
	Queue          string
	State          state
	N, First, Last int64
	AgeSeconds     float64
	// Weight is how many rows each of them stands for.
	Weight float64
}

// tally is what is known of a queue.
type tally struct {
	counts      map[state]float64
	exact       map[state]bool // of a sampled queue
	sampled     bool
	oldestReady time.Duration
	// read, first and last describe the rows that were seen.
	read, first, last int64
}

func (t *tally) add(g group) {
	t.counts[g.State] += float64(g.N) * g.Weight
	t.read, t.first, t.last = t.read+g.N, min(t.first, g.First), max(t.last, g.Last)
	if g.State == stateReady {
		t.oldestReady = max(t.oldestReady, time.Duration(g.AgeSeconds*float64(time.Second)))
	}
}

func (t *tally) merge(other *tally) {
	for s, n := range other.counts {
		t.counts[s] += n
	}
	t.oldestReady = max(t.oldestReady, other.oldestReady)
}

// refine takes a state's count from an index scan, which is a lower bound unless complete.
func (t *tally) refine(s state, found float64, complete bool) {
	if t.exact[s] = complete; complete || found > t.counts[s] {
		t.counts[s] = found
	}
}

func (t *tally) count(s state) Count {
	return Count{N: int64(math.Round(t.counts[s])), Estimate: t.sampled && !t.exact[s]}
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
	for _, queue := range sampled {
		t, timers, parked, leased := tallies[queue], timers[queue], parked[queue], leased[queue]
		allTimers, allParked := timers.read < int64(c.rows), parked.read < int64(c.rows)
		t.refine(stateLeased, leased.counts[stateLeased], leased.read < int64(c.leasedRows))
		t.refine(stateScheduled, timers.counts[stateScheduled], allTimers)
		t.refine(stateBlocked, parked.counts[stateBlocked], allParked)
		t.refine(stateRetrying, timers.counts[stateRetrying]+parked.counts[stateRetrying], allTimers && allParked)
	}
	return tallies, nil
}
