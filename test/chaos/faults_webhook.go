//go:build linux

package main

import (
	"context"
	"math/rand/v2"
	"net/http"

	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/test/chaos/check"
)

// deadLettersPerOutage is how many refusals in a row a relay may believe, before it takes them for an outage.
const deadLettersPerOutage = 10

// refuseOne publishes a message that the webhook never takes, as a firewall refuses one
// body. The fault ends at the first refusal, so the way to the dead letters is timed.
func refuseOne(s script) strike {
	return func(ctx context.Context, r *rig, rng *rand.Rand) error {
		bait := []outbox.Message{{Queue: webhookQueue, Key: randomKey(rng), Payload: []byte{s}}}
		if err := r.publishers.insist(ctx, bait...); err != nil {
			return err
		}
		return until(ctx, "the webhook to refuse the message", func() bool { return r.webhook.refused(parseID(bait[0].ID)) })
	}
}

// refuseAll gives every request one answer, as for a wrong secret or a broken release.
// It begins and ends in the middle of the relays' writes.
func refuseAll(status int) strike {
	return func(ctx context.Context, r *rig, rng *rand.Rand) error {
		startsBefore := starts(r.relays)
		outage := check.Outage{Start: r.webhook.answerAll(status)}
		err := until(ctx, "the webhook to refuse a message", r.webhook.refusedAny)
		pause(ctx, between(rng, r.lease, 2*r.lease))
		outage.End = r.webhook.answerAll(0) - 1
		if status == http.StatusBadRequest {
			// A relay that starts during the outage knows nothing of it.
			outage.Allowance = deadLettersPerOutage * (replicas + starts(r.relays) - startsBefore)
			r.webhook.noteOutage(outage)
		}
		return err
	}
}

func starts(processes []*process) (n int) {
	for _, p := range processes {
		n += int(p.starts.Load())
	}
	return n
}
