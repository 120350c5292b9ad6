package doctor

import (
	"context"
	"fmt"

	"github.com/postern-outbox/postern/broker"
)

const (
	// waitingKeysSQL looks at the keys that are due last, which puts the held ones
	// first, and finds the message that each waits for.
	waitingKeysSQL = `SELECT w.key, w.held, h.id, h.attempts, coalesce(h.error, ''), extract(epoch FROM now() - h.created_at)::float8
		FROM (SELECT key, from_seq, due_at = 'infinity' AS held FROM @schema@.waiting_keys
			WHERE queue = $1::text AND due_at > now() ORDER BY due_at DESC LIMIT 500) w, LATERAL (
			(SELECT d.id, d.attempts, d.error, d.created_at FROM (
				SELECT * FROM @schema@.dead_letters WHERE w.held AND queue = $1::text AND seq >= w.from_seq ORDER BY seq LIMIT 100
			) d WHERE d.key = w.key AND d.holds_key LIMIT 1)
			UNION ALL (SELECT m.id, m.attempts, m.last_error, m.created_at FROM @schema@.messages m
				WHERE NOT w.held AND m.parked AND m.queue = $1::text AND m.key >= w.key AND m.key <= w.key AND m.seq >= w.from_seq
				ORDER BY m.key, m.seq LIMIT 1)) h
		ORDER BY w.held DESC, h.created_at LIMIT 5`

	commonestSQL = `SELECT error, count(*) FROM recent WHERE error IS NOT NULL GROUP BY error ORDER BY 2 DESC, 1 LIMIT 3`
	retriesSQL   = `WITH recent AS (SELECT CASE WHEN attempts > 0 THEN last_error END AS error FROM @schema@.messages
		WHERE queue = $1::text AND due_at > now() ORDER BY due_at LIMIT 1000) ` + commonestSQL
	deathsSQL = `WITH recent AS (SELECT error FROM @schema@.dead_letters WHERE queue = $1::text ORDER BY seq DESC LIMIT 1000) ` + commonestSQL
)

func (e *exam) checkFailures(ctx context.Context, q broker.QueueStatus) error {
	if err := e.checkKeys(ctx, q); err != nil {
		return err
	}
	retries, err := e.commonErrors(ctx, retriesSQL, q.Queue)
	if err != nil {
		return err
	}
	if len(retries) > 0 {
		e.report(Warning, "retrying", q.Queue, fmt.Sprintf("Queue %q has %s waiting to be retried. The commonest errors:%s", q.Queue, counted(q.Retrying, "message"), list(retries)),
			"Mend the cause before they run out of attempts and become dead letters.")
	}
	deaths, err := e.commonErrors(ctx, deathsSQL, q.Queue)
	if len(deaths) > 0 {
		e.report(Warning, "dead-letters", q.Queue, fmt.Sprintf("Queue %q has %s. The commonest errors of the latest:%s", q.Queue, counted(q.Dead, "dead letter"), list(deaths)),
			"Read them: "+e.command("dead list", q.Queue)+"\nMend the cause, then: "+e.command("dead redrive", q.Queue))
	}
	return err
}

func (e *exam) commonErrors(ctx context.Context, sql, queue string) (lines []string, err error) {
	rows, err := read[struct {
		Error string
		N     int
	}](ctx, e, sql, queue)
	for _, row := range rows {
		lines = append(lines, fmt.Sprintf("%d × %.300q", row.N, row.Error))
	}
	return lines, err
}

func (e *exam) checkKeys(ctx context.Context, q broker.QueueStatus) error {
	keys, err := read[struct {
		Key      string
		Held     bool
		ID       string
		Attempts int
		Error    string
		Seconds  float64
	}](ctx, e, waitingKeysSQL, q.Queue)
	if err != nil || len(keys) == 0 {
		return err
	}
	lines := make([]string, len(keys))
	for i, k := range keys {
		why := fmt.Sprintf("message %q, whose attempt %d failed with %.300q", k.ID, k.Attempts, k.Error)
		switch {
		case k.Held:
			why = fmt.Sprintf("dead letter %q, which failed with %.300q", k.ID, k.Error)
		case k.Attempts == 0:
			why = fmt.Sprintf("message %q, which is snoozed", k.ID)
		}
		lines[i] = fmt.Sprintf("%.100q waits %v for %s", k.Key, seconds(k.Seconds), why)
	}
	severity, fix := Warning, "Mend what makes these messages fail. Other keys are not held up."
	if keys[0].Held {
		severity = Problem
		fix = "A held key waits until its dead letter is redriven or purged. Mend the cause, then: " + e.command("dead redrive", q.Queue)
	}
	e.report(severity, "waiting-keys", q.Queue, fmt.Sprintf("Queue %q has keys that wait. The longest:%s", q.Queue, list(lines)), fix)
	return nil
}
