//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/postern-outbox/postern/test/chaos/check"
)

// burst is published just before each fault, so that it finds work in flight.
const burst = 1200

// run strikes faults until the options' goals are reached, and has the outcome
// judged. A run that was cut short returns an error, and a report too if it can.
func run(ctx context.Context, o options, bug *bug) (*report, error) {
	kinds, err := chooseFaults(o.only)
	if err != nil {
		return nil, err
	}
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	var r rig
	defer r.close()
	if err := r.start(ctx, o, bug, abort); err != nil {
		return nil, errors.Join(err, context.Cause(ctx))
	}

	rep := &report{options: o, postgres: r.db.server().Version()}
	plan, began, struck := newSchedule(o.seed, kinds), time.Now(), 0
	if o.duration == 0 && o.messages == 0 && o.faults == 0 {
		o.faults = len(kinds)
	}
	var episodes []check.Episode
	var trouble error
	for trouble == nil && (time.Since(began) < o.duration || struck < o.faults || int(r.publishers.committed.Load()) < o.messages) {
		faults, rng := plan.next()
		if r.db.pooled {
			rep.pooled += len(faults)
		}
		var e check.Episode
		e, trouble = r.suffer(ctx, faults, rng)
		episodes, struck = append(episodes, e), struck+len(faults)
	}
	r.publishers.stop()
	if trouble == nil {
		trouble = r.awaitDrained(ctx)
	}
	rep.took = time.Since(began)
	_ = os.WriteFile(filepath.Join(o.dir, "postgres.log"), []byte(r.db.server().Log()), 0o600)
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	history, err := r.collect(ctx)
	if err != nil {
		return nil, errors.Join(trouble, err)
	}
	history.Episodes = episodes
	rep.Result = check.Judge(history)
	return rep, trouble
}

// suffer strikes the faults together, and waits until the rig has recovered.
func (r *rig) suffer(ctx context.Context, faults []fault, rng *rand.Rand) (e check.Episode, err error) {
	began := time.Now()
	// A burst that fails, on a connection that the last fault broke, only makes this one milder.
	_ = r.publishers.commit(ctx, randomMessages(rng, burst)...)
	var strikes errgroup.Group
	for i, f := range faults {
		e.Faults = append(e.Faults, f.name)
		own := rand.New(rand.NewPCG(rng.Uint64(), 0))
		strikes.Go(func() error {
			pause(ctx, between(own, 10*time.Millisecond, 100*time.Millisecond+time.Duration(i)*500*time.Millisecond))
			if err := f.strike(ctx, r, own); err != nil {
				return fmt.Errorf("%s: %w", f.name, err)
			}
			return nil
		})
	}
	err = strikes.Wait()
	ended := time.Now()
	if err == nil {
		err = r.awaitDelivery(ctx)
	}
	drained := time.Now()
	if err == nil {
		err = r.repair(ctx)
	}
	e.End, e.Until = check.At(ended), check.Now()
	log.Printf("%v: lasted %.1f s, drained %.1f s later, %d messages so far",
		e.Faults, ended.Sub(began).Seconds(), drained.Sub(ended).Seconds(), r.publishers.committed.Load())
	return e, err
}

func between(rng *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(rng.Int64N(int64(most-least)))
}
