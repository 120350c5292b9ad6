package doctor

import (
	"context"
	"fmt"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/internal/store/admin"
)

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
			"Mend the cause before they run out of attempts and become dead letters.")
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
