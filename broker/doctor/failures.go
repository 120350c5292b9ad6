package doctor

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/internal/store/admin"
)

// maxFailingWaits is for how many times MaxWait a message may fail while its
// destination works. A few retries with backoff take longer than one.
const maxFailingWaits = 6

// checkLongFailures leaves out the queues whose problem already quotes their error.
func (e *exam) checkLongFailures(queues []broker.QueueStatus) {
	for _, q := range queues {
		if slices.ContainsFunc(e.findings, func(f Finding) bool { return f.Queue == q.Queue && f.Severity == Problem }) {
			continue
		}
		e.report(Problem, "failing", q.Queue, fmt.Sprintf("Queue %q %s.%s", q.Queue, failingFor(q), lastError(q)),
			"Mend the cause; delivery then goes on by itself.\n"+e.setAsideAdvice(q))
	}
}

func (e *exam) setAsideAdvice(q broker.QueueStatus) string {
	return fmt.Sprintf("The message that failed last has the id %q. To set one message aside as a dead letter: %s ID", q.LastFailedID, e.command("dead add", q.Queue))
}

func failingFor(q broker.QueueStatus) string {
	return fmt.Sprintf("has been failing for %v, with %s ready, %s retrying and %s blocked, the oldest %v old",
		q.FailingFor.Round(time.Second), counted(q.Ready, "message"), q.Retrying, q.Blocked, q.OldestAge.Round(time.Second))
}

// lastError is a sentence to append, or empty.
func lastError(q broker.QueueStatus) string {
	switch {
	case q.LastError == "":
		return ""
	case q.SinceLastError < time.Second:
		return fmt.Sprintf(" The last error was %.300q.", q.LastError)
	}
	return fmt.Sprintf(" The last error, %v ago, was %.300q.", q.SinceLastError.Round(time.Second), q.LastError)
}

func (e *exam) checkOrphanedKeys(ctx context.Context) error {
	orphans, err := e.db.OrphanedKeys(ctx)
	for len(orphans) > 0 {
		queue, keys := orphans[0].Queue, []string{}
		for ; len(orphans) > 0 && orphans[0].Queue == queue; orphans = orphans[1:] {
			keys = append(keys, fmt.Sprintf("%.100q", orphans[0].Key))
		}
		e.report(Problem, "orphaned-keys", queue,
			fmt.Sprintf("Queue %q has keys that are held although their dead letter is gone, as after a DELETE by hand:%s", queue, list(keys)),
			"A running subscriber or relay frees them by itself; start one if there is none. To delete dead letters and free their keys at once: "+e.command("dead purge", queue)+" ID")
	}
	return err
}

func (e *exam) checkFailures(ctx context.Context, q broker.QueueStatus) error {
	if err := e.checkKeys(ctx, q); err != nil {
		return err
	}
	retries, err := e.db.RetryErrors(ctx, q.Queue)
	if err != nil {
		return err
	}
	if len(retries) > 0 {
		e.report(Warning, "retrying", q.Queue, fmt.Sprintf("Queue %q has %s waiting to be retried. The commonest errors:%s", q.Queue, counted(q.Retrying, "message"), listErrors(retries)),
			"Mend the cause. A message that runs out of attempts becomes a dead letter.")
	}
	deaths, err := e.db.DeadErrors(ctx, q.Queue)
	if len(deaths) > 0 {
		e.report(Warning, "dead-letters", q.Queue, fmt.Sprintf("Queue %q has %s. The commonest errors of the latest:%s", q.Queue, counted(q.Dead, "dead letter"), listErrors(deaths)),
			"Read them: "+e.command("dead list", q.Queue)+"\nMend the cause, then: "+e.command("dead redrive", q.Queue))
	}
	return err
}

func listErrors(counts []admin.ErrorCount) string {
	lines := make([]string, len(counts))
	for i, c := range counts {
		lines[i] = fmt.Sprintf("%d × %.300q", c.N, c.Error)
	}
	return list(lines)
}

func (e *exam) checkKeys(ctx context.Context, q broker.QueueStatus) error {
	keys, err := e.db.WaitingKeys(ctx, q.Queue)
	if err != nil || len(keys) == 0 {
		return err
	}
	lines := make([]string, len(keys))
	for i, k := range keys {
		why := fmt.Sprintf("message %q, whose attempt %d failed with %.300q", k.ID, k.Attempts, k.Error)
		switch {
		case k.Held:
			why = fmt.Sprintf("dead letter %q, which failed with %.300q", k.ID, k.Error)
		case k.Attempts == 0 && k.Error != "":
			why = fmt.Sprintf("message %q, which failed with %.300q", k.ID, k.Error)
		case k.Attempts == 0:
			why = fmt.Sprintf("message %q, which is snoozed", k.ID)
		}
		lines[i] = fmt.Sprintf("%.100q waits %v for %s", k.Key, seconds(k.Seconds), why)
	}
	severity, fix := Warning, "Mend what makes these messages fail. A key that waits holds up no other."
	if keys[0].Held {
		severity = Problem
		fix = "A held key waits until its dead letter is redriven or purged. Mend the cause, then: " + e.command("dead redrive", q.Queue)
	}
	e.report(severity, "waiting-keys", q.Queue, fmt.Sprintf("Queue %q has keys that wait. The longest:%s", q.Queue, list(lines)), fix)
	return nil
}
