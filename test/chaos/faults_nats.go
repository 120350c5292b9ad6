//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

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

// fillStream sets a limit and fills the stream up to it. A limit below what the
// stream holds by then would discard messages, hence the headroom.
func fillStream(ctx context.Context, r *rig, rng *rand.Rand) error {
	const headroom, streamFull = 10_000, 10077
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
	pause(ctx, between(rng, lease/4, 3*lease/2))
	return errors.Join(c.limitStream(ctx, -1), c.awaitWritable(ctx))
}
