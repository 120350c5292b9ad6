package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/postern-outbox/postern/benchmarks/internal/rig"
)

// batchPublish stores the backlog with one call and one commit per 5,000 messages, one call at a time.
type batchPublish struct{ system transactional }

func (b batchPublish) measure(ctx context.Context, l *lab) (figures, error) {
	load := rig.Load{Messages: l.scaled(backlog)}
	messages := load.Batch(0, load.Messages)
	return l.onSite(ctx, b.system, func(s *site) (figures, error) {
		began := time.Now()
		for batch := range slices.Chunk(messages, 5000) {
			if err := s.publish(ctx, batch); err != nil {
				return nil, err
			}
		}
		took, tally := time.Since(began), rig.NewTally(load)
		if err := tally.AddRows(ctx, s.pool, b.system.idsSQL()); err != nil {
			return nil, err
		}
		return figures{rate: perSecond(load.Messages, took)}, tally.Check(load.Messages)
	})
}

// writers is an application's commit rate, with a consumer running and a log flush that takes 1 ms longer.
type writers struct{ system transactional }

func (w writers) measure(ctx context.Context, l *lab) (figures, error) {
	const count, warmUp = 32, 300 * time.Millisecond
	window, load := max(l.scaledTime(2*time.Second), warmUp), rig.Load{Messages: 10_000_000}
	slowFlush := []func(*pgxpool.Config){rig.Setting("commit_delay", "1000"), rig.Setting("commit_siblings", "0")}
	return l.onSite(ctx, w.system, func(s *site) (figures, error) {
		pool, err := s.Pool(ctx, count, slowFlush...)
		if err != nil {
			return nil, err
		}
		if _, err := pool.Exec(ctx, "CREATE TABLE orders (id bigint PRIMARY KEY, amount integer NOT NULL)"); err != nil {
			return nil, err
		}
		publish, err := w.system.txPublisher(pool)
		if err != nil {
			return nil, err
		}
		var begun, timed atomic.Int64
		commit := func(ctx context.Context) error {
			return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
				n := int(begun.Add(1) - 1)
				if _, err := tx.Exec(ctx, "INSERT INTO orders VALUES ($1, 100)", n); err != nil {
					return err
				}
				return publish(ctx, tx, load.Message(n))
			})
		}
		tally := rig.NewTally(load)
		err = s.consuming(ctx, tallyOnly(tally), func(ctx context.Context) error {
			from := time.Now().Add(warmUp)
			until := from.Add(window)
			var group errgroup.Group
			for range count {
				group.Go(func() error {
					for {
						if err := commit(ctx); err != nil || time.Now().After(until) {
							return err
						}
						if time.Now().After(from) {
							timed.Add(1)
						}
					}
				})
			}
			if err := group.Wait(); err != nil {
				return err
			}
			_, err := s.finish(ctx, tally, int(begun.Load()))
			return err
		})
		return figures{rate: perSecond(int(timed.Load()), window)}, errors.Join(err, tally.Check(int(begun.Load())))
	}, slowFlush...)
}

// latency is the time from the start of a publishing transaction to the handler, for lone messages.
type latency struct{ system transactional }

func (lt latency) measure(ctx context.Context, l *lab) (figures, error) {
	const warmUp = 10
	load := rig.Load{Messages: warmUp + l.scaled(500)}
	return l.onSite(ctx, lt.system, func(s *site) (figures, error) {
		publish, err := lt.system.txPublisher(s.pool)
		if err != nil {
			return nil, err
		}
		var took rig.Samples
		tally, arrivals := rig.NewTally(load), make(chan time.Time, 2*load.Messages)
		err = s.consuming(ctx, func(_ context.Context, id string, _ []byte) error {
			arrivals <- time.Now()
			tally.Add(id)
			return nil
		}, func(ctx context.Context) error {
			// Uneven pauses keep in step with nobody's timer, and are the same for every system.
			pauses := rand.New(rand.NewPCG(1, 1))
			for _, m := range load.Batch(0, load.Messages) {
				if err := rig.Sleep(ctx, 40*time.Millisecond+time.Duration(pauses.Int64N(int64(40*time.Millisecond)))); err != nil {
					return err
				}
				began := time.Now()
				if err := pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error { return publish(ctx, tx, m) }); err != nil {
					return err
				}
				select {
				case at := <-arrivals:
					took = append(took, milliseconds(at.Sub(began)))
				case <-ctx.Done():
					return context.Cause(ctx)
				}
			}
			_, err := s.finish(ctx, tally, load.Messages)
			return err
		})
		if err != nil {
			return nil, err
		}
		took = took[warmUp:]
		return figures{medianLatency: {took.Median()}, p99Latency: {took.Quantile(0.99)}}, tally.Check(load.Messages)
	})
}
