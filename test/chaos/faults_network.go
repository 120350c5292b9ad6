//go:build linux

package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/postern-outbox/postern/outbox"
)

// onLinks afflicts the links of one client or of all, for less or more than a lease.
func onLinks(to func(*rig) network, afflict func(context.Context, []*link, time.Duration) error) strike {
	return func(ctx context.Context, r *rig, rng *rand.Rand) error {
		return afflict(ctx, slices.Concat(victims(rng, to(r))...), between(rng, r.lease/4, 3*r.lease/2))
	}
}

func cutLinks(ctx context.Context, links []*link, d time.Duration) (err error) {
	for _, l := range links {
		err = errors.Join(err, l.setCut(true))
	}
	pause(ctx, d)
	for _, l := range links {
		err = errors.Join(err, l.setCut(false))
	}
	return err
}

// slowLinks adds a tenth of the fault's length in each direction.
func slowLinks(ctx context.Context, links []*link, d time.Duration) error {
	set := func(delay time.Duration) {
		for _, l := range links {
			l.requests.delay.Store(int64(delay))
			l.replies.delay.Store(int64(delay))
		}
	}
	set(d / 10)
	pause(ctx, d)
	set(0)
	return nil
}

const (
	narrowRate = 400_000 // bytes per second
	// A queue's large messages together take longer to cross than a claim or a write may last.
	largeSize, largePerQueue = 20_000, 150
)

// narrowLinks takes the bandwidth from every client, and sends large messages through. It lasts
// until each queue has moved a tenth of them: a client that only starts over gets nowhere.
func narrowLinks(to func(*rig) network, through ...string) strike {
	return func(ctx context.Context, r *rig, rng *rand.Rand) error {
		set := func(rate int64) {
			for _, l := range slices.Concat(to(r)...) {
				l.requests.rate.Store(rate)
				l.replies.rate.Store(rate)
			}
		}
		set(narrowRate)
		defer set(0)
		var large []outbox.Message
		for _, queue := range through {
			for range largePerQueue {
				large = append(large, outbox.Message{Queue: queue, Key: randomKey(rng), Payload: randomPayload(rng, largeSize)})
			}
		}
		if err := r.publishers.insist(ctx, large...); err != nil {
			return err
		}
		// This fault is no excuse for standing still.
		r.striking.Add(-1)
		defer r.striking.Add(1)
		for _, queue := range through {
			b := backlog{"the large messages of queue " + queue, `queue = $1 AND octet_length(payload) = $2`, []any{queue, largeSize}}
			if err := r.awaitShrunk(ctx, b, largePerQueue*9/10); err != nil {
				return err
			}
		}
		return nil
	}
}

func silenceLinks(ctx context.Context, links []*link, d time.Duration) error {
	drop(ctx, links, d, true)
	return cutLinks(ctx, links, 0)
}

// loseReplies lets commits and publishes through, but not the news of them.
func loseReplies(ctx context.Context, links []*link, d time.Duration) error {
	drop(ctx, links, d, false)
	return cutLinks(ctx, links, 0)
}

// orphanConnections leaves connections silent for ever while new ones work, as when a
// host vanishes or a firewall forgets them. Only a client's own timeouts end that.
func orphanConnections(ctx context.Context, links []*link, d time.Duration) error {
	drop(ctx, links, d, true)
	return nil
}

// drop swallows traffic with no sign to either end. A connection that loses any stays silent.
func drop(ctx context.Context, links []*link, d time.Duration, requestsToo bool) {
	set := func(dropping bool) {
		for _, l := range links {
			l.requests.dropping.Store(dropping && requestsToo)
			l.replies.dropping.Store(dropping)
		}
	}
	set(true)
	pause(ctx, d)
	set(false)
}
