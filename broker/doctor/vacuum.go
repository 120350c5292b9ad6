package doctor

import (
	"context"
	"fmt"
)

// maxHorizonLag judges, in transactions, a holder whose age in time cannot be seen.
const maxHorizonLag = 100_000

// horizonSQL finds what keeps vacuum from removing delivered messages. A snapshot
// counts only in this database, or a standby's; a writing transaction counts in any.
const horizonSQL = `(SELECT ` + sessionSQL + `, coalesce(extract(epoch FROM now() - a.xact_start), 0)::float8,
		greatest(age(a.backend_xmin), age(a.backend_xid)),
		CASE WHEN a.datname IS NULL THEN 'It feeds a standby. End the long query there, or turn hot_standby_feedback off.'
		ELSE format('End the transaction: SELECT pg_terminate_backend(%s);%sidle_in_transaction_session_timeout prevents a repeat.', a.pid, chr(10)) END
	FROM pg_stat_activity a
	WHERE a.pid <> pg_backend_pid() AND a.usename IS NOT NULL AND a.pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
	  AND (a.backend_xid IS NOT NULL OR a.backend_xmin IS NOT NULL AND coalesce(a.datname = current_database(), true))
	  AND coalesce(now() - a.xact_start > make_interval(secs => $1::float8), greatest(age(a.backend_xmin), age(a.backend_xid)) > $2::integer)
	ORDER BY 3 DESC LIMIT 5)
	UNION ALL (SELECT format('Prepared transaction %L', gid), extract(epoch FROM now() - prepared)::float8, age(transaction),
		format('In database %I, finish it: COMMIT PREPARED %2$L; or ROLLBACK PREPARED %2$L;', database, gid)
	FROM pg_prepared_xacts WHERE now() - prepared > make_interval(secs => $1::float8) ORDER BY 3 DESC LIMIT 5)
	UNION ALL (SELECT format('%s replication slot %s', CASE WHEN active THEN 'The' ELSE 'The inactive' END, slot_name), 0, age(xmin),
		format('Let its standby catch up, or if that is gone for good: SELECT pg_drop_replication_slot(%L);', slot_name)
	FROM pg_replication_slots WHERE xmin IS NOT NULL AND (NOT active OR age(xmin) > $2::integer) ORDER BY 3 DESC LIMIT 5)`

func (e *exam) checkHorizon(ctx context.Context) error {
	holders, err := inspect[struct {
		Who     string
		Seconds float64
		Lag     int64
		Fix     string
	}](ctx, e, horizonSQL, e.MaxTransactionAge.Seconds(), maxHorizonLag)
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

// bloatSQL takes a vacuum as late when the last one is five of autovacuum's rounds ago.
const bloatSQL = `SELECT s.relname::text, s.n_dead_tup, greatest(s.n_live_tup, c.reltuples::bigint), pg_relation_size(s.relid),
		coalesce(greatest(s.last_vacuum, s.last_autovacuum) < now() - 5 * current_setting('autovacuum_naptime')::interval, true)
	FROM pg_stat_user_tables s JOIN pg_class c ON c.oid = s.relid
	WHERE s.schemaname = @name@ AND s.relname IN ('messages', 'leases', 'waiting_keys', 'dead_letters') ORDER BY 1`

func (e *exam) checkBloat(ctx context.Context) error {
	tables, err := inspect[struct {
		Name              string
		Dead, Live, Bytes int64
		VacuumIsLate      bool
	}](ctx, e, bloatSQL)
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
