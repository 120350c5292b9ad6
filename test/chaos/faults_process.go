//go:build linux

package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/postern-outbox/postern/outbox"
)

// endProcesses signals its victims and starts them again, as a supervisor would.
func endProcesses(among func(*rig) []*process, signal syscall.Signal) strike {
	return func(ctx context.Context, r *rig, rng *rand.Rand) error {
		return bounce(ctx, victims(rng, among(r)), signal, between(rng, 0, 500*time.Millisecond))
	}
}

func bounce(ctx context.Context, processes []*process, signal syscall.Signal, down time.Duration) error {
	var ending errgroup.Group
	for _, p := range processes {
		ending.Go(func() error { return p.end(signal) })
	}
	if err := ending.Wait(); err != nil {
		return err
	}
	pause(ctx, down)
	var err error
	for _, p := range processes {
		err = errors.Join(err, p.start())
	}
	return err
}

func freezeRelay(ctx context.Context, r *rig, rng *rand.Rand) error {
	victim := r.relays[rng.IntN(replicas)]
	victim.signal(syscall.SIGSTOP)
	defer victim.signal(syscall.SIGCONT)
	pause(ctx, between(rng, r.lease+200*time.Millisecond, r.lease+time.Second))
	return nil
}

// freezeSubscriber aims at the fence. It freezes the process that is in the middle
// of a lingering call, and wakes it while the other is in the middle of the same
// message, so that the stale outcome reaches a row that is still there.
func freezeSubscriber(ctx context.Context, r *rig, rng *rand.Rand) error {
	bait := []outbox.Message{{Queue: singleQueue, Payload: []byte{linger}}}
	calls := func(n int) []*process {
		// Another fault may keep the message from arriving at all.
		for deadline := time.Now().Add(2 * r.lease); time.Now().Before(deadline) && ctx.Err() == nil; pause(ctx, 5*time.Millisecond) {
			if began := r.journal.lingeringOver(bait[0].ID); len(began) >= n {
				return began
			}
		}
		return nil
	}
	victim := r.subscribers[rng.IntN(replicas)]
	var caught []*process
	if r.publishers.commit(ctx, bait...) == nil {
		caught = calls(1)
	}
	if caught != nil {
		victim = caught[0]
	}
	victim.signal(syscall.SIGSTOP)
	defer victim.signal(syscall.SIGCONT)
	thaw := time.Now().Add(r.lease + 100*time.Millisecond)
	if caught != nil {
		calls(2)
	}
	pause(ctx, time.Until(thaw))
	return nil
}
