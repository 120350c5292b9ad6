package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgerrcode"

	"github.com/postern-outbox/postern/internal/backoff"
	"github.com/postern-outbox/postern/internal/readiness"
)

// smallestStepPatience is how long a step that cannot shrink is tried again. It
// may be waiting for the queue lock, so this equals the lock timeout.
const smallestStepPatience = 10 * time.Second

// steps sizes the transactions of one job so that they fit the session's
// statement_timeout. The zero value starts at full size.
type steps struct{ size backoff.Size }

// do calls try with a size of up to most, and again with a smaller one while it
// times out. A try that timed out has rolled back.
func (s *steps) do(ctx context.Context, most int, try func(size int) error) error {
	var stuckFor time.Duration
	for {
		size, began := s.size.Of(int64(most)), time.Now()
		err := try(int(size))
		took := time.Since(began)
		if err == nil {
			s.size.Succeeded(size, took)
		}
		if readiness.SQLState(err) != pgerrcode.QueryCanceled || ctx.Err() != nil {
			return err
		}
		if s.size.TimedOut(size, took); size == 1 {
			stuckFor += took
		}
		if stuckFor > smallestStepPatience {
			return fmt.Errorf("%w; even the smallest step takes longer, so look for a lock with postern doctor, or raise this role's statement_timeout", err)
		}
	}
}

// each calls try with consecutive parts of seqs until all are done.
func (s *steps) each(ctx context.Context, seqs []int64, try func(part []int64) error) (err error) {
	for len(seqs) > 0 && err == nil {
		err = s.do(ctx, len(seqs), func(size int) error {
			err := try(seqs[:size])
			if err == nil {
				seqs = seqs[size:]
			}
			return err
		})
	}
	return err
}

// singleStep is [steps.do] for work that has one size.
func singleStep(ctx context.Context, try func() error) error {
	return new(steps).do(ctx, 1, func(int) error { return try() })
}
