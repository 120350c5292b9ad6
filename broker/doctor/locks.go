package doctor

import (
	"context"
	"fmt"
	"slices"
)

// sessionSQL describes the session a of pg_stat_activity. Its query could hold a secret, and is left out.
const sessionSQL = `format('Session %s (role %s, application "%s"%s)', a.pid, a.usename, a.application_name, ', ' || a.state)`

// locksSQL finds who holds a queue's turn, or a table lock that keeps writers out.
const locksSQL = `SELECT l.virtualtransaction, coalesce(l.pid, 0), coalesce(c.relname::text, ''), l.mode,
		CASE WHEN a.pid IS NULL THEN 'A prepared transaction' ELSE ` + sessionSQL + ` END
	FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid) LEFT JOIN pg_class c ON c.oid = l.relation
	WHERE l.granted AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
	  AND (l.locktype = 'advisory' AND l.classid = @hash@ AND l.objsubid = 2
	       OR c.relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = @name@)
	          AND c.relname IN ('messages', 'leases', 'waiting_keys', 'dead_letters', 'paused_queues', 'bindings')
	          AND l.mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock'))
	ORDER BY 1, 4`

type lock struct {
	Transaction         string
	PID                 int
	Table, Mode, Holder string
}

func (e *exam) checkLocks(ctx context.Context) error {
	before, err := inspect[lock](ctx, e, locksSQL)
	if err != nil || len(before) == 0 {
		return err
	}
	if err := observe(ctx); err != nil {
		return err
	}
	after, err := inspect[lock](ctx, e, locksSQL)
	after = slices.DeleteFunc(after, func(l lock) bool {
		return !slices.ContainsFunc(before, func(earlier lock) bool { return earlier.Transaction == l.Transaction })
	})
	for _, l := range after {
		e.unreadable = e.unreadable || l.Mode == "AccessExclusiveLock"
	}
	for _, l := range slices.CompactFunc(after, func(a, b lock) bool { return a.Transaction == b.Transaction }) {
		what := "a queue's turn, so nothing of that queue can be leased"
		if l.Table != "" {
			what = fmt.Sprintf("an %s on table %s, which publishers or subscribers wait for", l.Mode, l.Table)
		}
		fix := fmt.Sprintf("Let it finish, or end it: SELECT pg_terminate_backend(%d);", l.PID)
		if l.PID == 0 {
			fix = "Find it in pg_prepared_xacts, then COMMIT PREPARED or ROLLBACK PREPARED."
		}
		e.report(Problem, "lock", "", fmt.Sprintf("%s has for over %v held %s.", l.Holder, observation, what), fix)
	}
	return err
}
