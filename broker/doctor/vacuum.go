package doctor

import (
	"context"
	"fmt"
)

// maxHorizonLag judges, in transactions, a holder whose age in time cannot be seen.
const maxHorizonLag = 100_000

func (e *exam) checkHorizon(ctx context.Context) error {
	holders, err := e.db.VacuumHolders(ctx, e.MaxTransactionAge, maxHorizonLag)
	for _, h := range holders {
		span := fmt.Sprintf("%d transactions", h.Lag)
		if h.Seconds > 0 {
			span = fmt.Sprintf("%v and %s", seconds(h.Seconds), span)
		}
		e.report(Problem, "vacuum-held", "",
			fmt.Sprintf("%s has held vacuum back for %s. Delivered messages stay on disk until it ends.", h.Who, span), h.Fix)
	}
	return err
}

const (
	// maxDeadRows is ten times what makes a vacuum of messages due.
	maxDeadRows = 100_000
	// A row takes about 2 kB at most, since larger payloads move to the TOAST table.
	maxBytesPerRow = 4096
	minBloatBytes  = 64 << 20
)

func (e *exam) checkBloat(ctx context.Context) error {
	tables, err := e.db.TableSizes(ctx)
	for _, t := range tables {
		switch {
		case t.Dead >= maxDeadRows && t.VacuumIsLate:
			e.report(Warning, "bloat", "",
				fmt.Sprintf("Table %s has about %d dead rows beside %d live ones, and has not been vacuumed lately.", t.Name, t.Dead, t.Live),
				fmt.Sprintf("VACUUM %s;\nIf it comes back, autovacuum has no free worker or is too slow: raise autovacuum_max_workers, or set the table's autovacuum_vacuum_cost_delay to 0.", e.table(t.Name)))
		case t.Name != "leases" && t.Bytes >= minBloatBytes && t.Bytes > maxBytesPerRow*(t.Live+t.Dead):
			e.report(Warning, "bloat", "",
				fmt.Sprintf("Table %s takes %d MiB for about %d rows, as after a large backlog. New rows reuse the space.", t.Name, t.Bytes>>20, t.Live),
				fmt.Sprintf("To give it back, at the price of a short lock: VACUUM (TRUNCATE) %[1]s; REINDEX TABLE CONCURRENTLY %[1]s;", e.table(t.Name)))
		}
	}
	return err
}
