//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// restartNATS stops the whole cluster. The fault lasts until the stream has elected a leader.
func restartNATS(ctx context.Context, r *rig, rng *rand.Rand) error {
	if err := bounce(ctx, r.nats.nodes, syscall.SIGTERM, between(rng, 0, time.Second)); err != nil {
		return err
	}
	return r.nats.awaitWritable(ctx)
}

// killLeader keeps the leader down until the other two have taken over.
func killLeader(ctx context.Context, r *rig, _ *rand.Rand) error {
	stream, err := r.nats.awaitHealthy(ctx)
	if err != nil {
		return err
	}
	name := stream.CachedInfo().Cluster.Leader
	i := slices.IndexFunc(r.nats.nodes, func(p *process) bool { return p.name == name })
	if i < 0 {
		return fmt.Errorf("the leader %q is none of the nodes", name)
	}
	leader := r.nats.nodes[i]
	if err := leader.end(syscall.SIGKILL); err != nil {
		return err
	}
	return errors.Join(r.nats.awaitWritable(ctx), leader.start())
}

// streamFull is the error code of a stream that has no room.
const streamFull = 10077

// fillStream sets a limit, fills the stream up to it, and sees a relay refused. A limit
// below what the stream holds by then would discard messages, hence the headroom.
func fillStream(ctx context.Context, r *rig, rng *rand.Rand) error {
	const headroom = 10_000
	c := &r.nats
	stream, err := c.awaitHealthy(ctx)
	if err != nil {
		return err
	}
	if err := c.limitStream(ctx, int64(stream.CachedInfo().State.Msgs)+headroom); err != nil {
		return err
	}
	err = askNATS(ctx, "the stream to fill", func(ctx context.Context) error {
		for range headroom / 4 {
			if err := c.conn.Publish(ballastSubject, nil); err != nil {
				return err
			}
		}
		_, err := c.js.Publish(ctx, ballastSubject, nil)
		if refusal, ok := errors.AsType[*jetstream.APIError](err); ok && refusal.ErrorCode == streamFull {
			return nil
		}
		return errors.Join(errors.New("it has not refused a message for being full"), err)
	})
	if err != nil {
		return err
	}
	// The harness has its own inboxes, so these are the answers to the relays.
	before := c.refusals.Load()
	answers, err := c.conn.Subscribe(nats.InboxPrefix+">", func(m *nats.Msg) {
		var answer struct{ Error jetstream.APIError }
		if json.Unmarshal(m.Data, &answer) == nil && answer.Error.ErrorCode == streamFull {
			c.refusals.Add(1)
		}
	})
	if err != nil {
		return err
	}
	err = until(ctx, "the full stream to refuse a relay's message", func() bool { return c.refusals.Load() > before })
	pause(ctx, between(rng, r.lease/4, 3*r.lease/2))
	return errors.Join(err, answers.Unsubscribe(), c.limitStream(ctx, -1), c.awaitWritable(ctx))
}
