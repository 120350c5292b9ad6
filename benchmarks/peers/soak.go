package main

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/postern-outbox/postern/benchmarks/internal/rig"
	"github.com/postern-outbox/postern/migrations"
)

const (
	soakTime      = 5 * time.Minute
	soakStretches = 60
	soakBatch     = 500
	soakWriters   = 2
)

// soak publishes and consumes at half the peak rate, and samples size and latency as it goes.
type soak struct{ costDelay *time.Duration }

func (k soak) measure(ctx context.Context, l *lab) (figures, error) {
	peak, err := l.onSite(ctx, postern{}, func(s *site) (figures, error) { return s.peak(ctx, l.scaled(2*backlog)) })
	if err != nil {
		return nil, err
	}
	return l.onSite(ctx, postern{}, func(s *site) (figures, error) {
		if k.costDelay != nil {
			alter, err := migrations.AutovacuumSQL("", migrations.Autovacuum{CostDelay: k.costDelay})
			if err != nil {
				return nil, err
			}
			if _, err := s.observer.Exec(ctx, alter); err != nil {
				return nil, err
			}
		}
		got, err := s.soak(ctx, peak[peakRate].Median()/2, l.scaledTime(soakTime))
		return got.extend(peak), err
	})
}

// publishAll publishes the load in batches, each once wait returns for its first message.
func (s *site) publishAll(ctx context.Context, load rig.Load, wait func(ctx context.Context, n int) error) error {
	var taken atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for range soakWriters {
		group.Go(func() error {
			for {
				from := int(taken.Add(soakBatch)) - soakBatch
				if from >= load.Messages {
					return nil
				}
				batch := load.Batch(from, soakBatch)
				if err := wait(ctx, from); err != nil {
					return err
				}
				if err := s.publish(ctx, batch); err != nil {
					return err
				}
			}
		})
	}
	return group.Wait()
}

// peak is the rate of publishing and consuming at once, with the publishers kept from running far ahead.
func (s *site) peak(ctx context.Context, messages int) (figures, error) {
	load := rig.Load{Messages: messages}
	tally, began := rig.NewTally(load), time.Now()
	var last time.Time
	err := s.consuming(ctx, tallyOnly(tally), func(ctx context.Context) error {
		err := s.publishAll(ctx, load, func(ctx context.Context, n int) error { return tally.Await(ctx, n-20_000) })
		if err == nil {
			last, err = s.finish(ctx, tally, messages)
		}
		return err
	})
	return figures{peakRate: perSecond(messages, last.Sub(began))}, errors.Join(err, tally.Check(messages))
}

// soak counts a message's latency from when it was due to be published, so a
// publisher that falls behind cannot hide a stall.
func (s *site) soak(ctx context.Context, perSec float64, length time.Duration) (figures, error) {
	load := rig.Load{Messages: max(int(perSec*length.Seconds()), soakStretches)}
	tally, waited := rig.NewTally(load), make([]float32, load.Messages)
	got, began := figures{}, time.Now()
	due := func(n int) time.Time {
		return began.Add(time.Duration(float64(n-n%soakBatch) / perSec * float64(time.Second)))
	}
	err := s.consuming(ctx, func(_ context.Context, id string, _ []byte) error {
		n := tally.Add(id)
		waited[n] = float32(milliseconds(time.Since(due(n))))
		return nil
	}, func(ctx context.Context) error {
		var group errgroup.Group
		group.Go(func() error { return s.sampleSizes(ctx, began, length, got) })
		err := s.publishAll(ctx, load, func(ctx context.Context, n int) error { return rig.Sleep(ctx, time.Until(due(n))) })
		var last time.Time
		if err == nil {
			last, err = s.finish(ctx, tally, load.Messages)
		}
		err = errors.Join(err, group.Wait())
		got[rate] = perSecond(load.Messages, last.Sub(began))
		return err
	})
	for i := range soakStretches {
		var stretch rig.Samples
		for _, ms := range waited[i*len(waited)/soakStretches : (i+1)*len(waited)/soakStretches] {
			stretch = append(stretch, float64(ms))
		}
		got[p99Latency] = append(got[p99Latency], stretch.Quantile(0.99))
	}
	return got, errors.Join(err, tally.Check(load.Messages))
}

func (s *site) sampleSizes(ctx context.Context, began time.Time, length time.Duration, got figures) error {
	for i := range soakStretches {
		at := length * time.Duration(i+1) / soakStretches
		if err := rig.Sleep(ctx, time.Until(began.Add(at))); err != nil {
			return err
		}
		var tables, indexes float64
		err := s.observer.QueryRow(ctx, `SELECT sum(pg_table_size(relid)) / 2^20, sum(pg_indexes_size(relid)) / 2^20
			FROM pg_stat_user_tables WHERE schemaname = 'postern'`).Scan(&tables, &indexes)
		if err != nil {
			return err
		}
		got.extend(figures{elapsed: {at.Seconds()}, tableSize: {tables}, indexSize: {indexes}})
	}
	return nil
}
