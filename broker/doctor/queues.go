package doctor

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/postern-outbox/postern/broker"
)

// maxExamined bounds the queues that are looked at closely for each kind of finding.
const maxExamined = 20

func (e *exam) checkQueues(ctx context.Context) error {
	status, err := e.broker.Status(ctx)
	if err != nil {
		return err
	}
	having := func(symptom func(broker.QueueStatus) bool) []broker.QueueStatus {
		queues := slices.DeleteFunc(slices.Clone(status.Queues), func(q broker.QueueStatus) bool { return !symptom(q) })
		if len(queues) > maxExamined {
			queues, status.Truncated = queues[:maxExamined], true
		}
		return queues
	}
	for _, q := range having(func(q broker.QueueStatus) bool { return q.Paused }) {
		e.report(Warning, "paused", q.Queue, fmt.Sprintf("Queue %q is paused, with %s ready.", q.Queue, counted(q.Ready, "message")),
			e.command("resume", q.Queue))
	}
	if err := e.checkMovement(ctx, having(func(q broker.QueueStatus) bool { return !q.Paused && q.OldestReadyAge > e.MaxWait })); err != nil {
		return err
	}
	for _, q := range having(func(q broker.QueueStatus) bool { return q.Retrying.N+q.Blocked.N+q.Dead.N > 0 }) {
		if err := e.checkFailures(ctx, q); err != nil {
			return err
		}
	}
	if status.Truncated {
		e.report(Warning, "incomplete", "", "There are too many queues to examine them all.", e.command("status", ""))
	}
	return nil
}

// glimpseSQL reads both ends of each queue, and what is leased: whichever way a
// queue is drained, some of these messages leave it.
const glimpseSQL = `SELECT q.queue, seen.seqs, seen.returns, coalesce(seen.error, ''),
		ARRAY(SELECT l.token || ' ' || l.expires_at FROM @schema@.leases l WHERE l.queue = q.queue AND l.expires_at > now()),
		EXISTS (SELECT FROM pg_locks l WHERE l.locktype = 'advisory' AND l.objsubid = 1 AND l.mode = 'ExclusiveLock' AND l.granted
			AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
			AND (l.classid::bigint << 32 | l.objid::bigint) = @schema@._gate(q.queue))
	FROM unnest($1::text[]) WITH ORDINALITY AS q(queue, n), LATERAL (
		SELECT array_agg(m.seq ORDER BY m.seq) AS seqs, array_agg(DISTINCT m.returned_by) FILTER (WHERE m.returned_by IS NOT NULL) AS returns,
			(array_agg(m.last_error ORDER BY m.due_at DESC NULLS LAST) FILTER (WHERE m.last_error IS NOT NULL))[1] AS error
		FROM (SELECT DISTINCT unnest(
			ARRAY(SELECT h.seq FROM @schema@.messages h WHERE h.queue = q.queue ORDER BY h.seq LIMIT 2000)
			|| ARRAY(SELECT t.seq FROM @schema@.messages t WHERE t.queue = q.queue ORDER BY t.seq DESC LIMIT 500)
			|| ARRAY(SELECT unnest(l.seqs) FROM @schema@.leases l WHERE l.queue = q.queue AND l.expires_at > now() LIMIT 2000)) AS seq) s,
			LATERAL (SELECT * FROM @schema@.messages x WHERE x.queue = q.queue AND x.seq = s.seq OFFSET 0) m) seen
	ORDER BY q.n`

const remainingSQL = `SELECT count(*) FROM @schema@._rows($1::text, $2::bigint[])`

// glimpse is a queue at one moment.
type glimpse struct {
	Queue string
	Seqs  []int64
	// Returns holds the leases that messages came back from.
	Returns   []int64
	LastError string
	Leases    []string
	// Guarded means that an idle subscriber holds the queue's gate.
	Guarded bool
}

// checkMovement watches queues whose oldest message is too old, to tell why.
func (e *exam) checkMovement(ctx context.Context, queues []broker.QueueStatus) error {
	if len(queues) == 0 {
		return nil
	}
	names := make([]string, len(queues))
	for i, q := range queues {
		names[i] = q.Queue
	}
	before, err := read[glimpse](ctx, e, glimpseSQL, names)
	if err != nil {
		return err
	}
	if err := observe(ctx); err != nil {
		return err
	}
	after, err := read[glimpse](ctx, e, glimpseSQL, names)
	if err != nil {
		return err
	}
	status, err := e.broker.Status(ctx, names...)
	if err != nil {
		return err
	}
	for i, q := range status.Queues {
		if q.OldestReadyAge <= e.MaxWait || q.Paused {
			continue
		}
		remaining, err := read[struct{ N int }](ctx, e, remainingSQL, q.Queue, before[i].Seqs)
		if err != nil {
			return err
		}
		e.explainWait(q, before[i], after[i], remaining[0].N < len(before[i].Seqs))
	}
	return nil
}

func (e *exam) explainWait(q broker.QueueStatus, before, after glimpse, moved bool) {
	waiting := fmt.Sprintf("Queue %q has %s ready, the oldest for %v", q.Queue, counted(q.Ready, "message"), q.OldestReadyAge.Round(time.Second))
	var lastError string
	if after.LastError != "" {
		lastError = fmt.Sprintf(" The last error was %.300q.", after.LastError)
	}
	switch {
	case moved:
		e.report(Warning, "backlog", q.Queue, waiting+". It is being drained, but has fallen behind.",
			"If it does not catch up, add workers or replicas, or speed up the handler or the sink. Follow it with: "+e.command("status --watch", ""))
	case hasNew(before.Returns, after.Returns):
		e.report(Problem, "stalled", q.Queue, waiting+". A subscriber or relay takes them and gives them back: its destination is down, misconfigured or failing."+lastError,
			"Mend the destination; delivery then goes on by itself. The relay's log and its dashboard say why a route waits, and 'postern relay --check' probes its sink.")
	case q.Leased.N > 0 || after.Guarded || hasNew(before.Leases, after.Leases):
		e.report(Warning, "slow", q.Queue, fmt.Sprintf("%s. A subscriber is there and holds %s, but finished none in %v.%s", waiting, counted(q.Leased, "message"), observation, lastError),
			"Look at its log for a handler or a sink that hangs, and give handlers a Timeout. If the work is just slow, add workers or replicas.")
	default:
		e.report(Problem, "unattended", q.Queue, waiting+", and nobody is draining it."+lastError,
			"Start its subscriber or relay, and check that it names this database, schema and queue. A relay that is running says in its log why it waits.\nIf the messages are not wanted: "+e.command("purge", q.Queue))
	}
}

func hasNew[T comparable](before, after []T) bool {
	return slices.ContainsFunc(after, func(item T) bool { return !slices.Contains(before, item) })
}
