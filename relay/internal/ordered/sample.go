package ordered

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/postern-outbox/postern/relay"
)

// sampleSize is how many items of a failed round are tried alone before the
// destination is taken to refuse everything.
const sampleSize = 16

// Sampler keeps it cheap to find out that a destination refuses everything,
// which by halving alone takes two sends per message. A sink has one for all its
// writes, and the zero value is ready.
type Sampler struct {
	// worked says that something was stored since the last sample that failed.
	worked atomic.Bool
}

func (s *Sampler) stored() {
	if s != nil {
		s.worked.Store(true)
	}
}

// sample sends some of a round's failed items alone, spread over the round, until
// one is stored. It returns those still to be sent. If none is stored, and the
// destination is not known to work either, they will be Unavailable.
func (p *progress[T]) sample(ctx context.Context, failed []int) (rest []int) {
	if p.Sampler == nil || p.sampled || len(failed) <= 2*sampleSize {
		return failed
	}
	p.sampled = true
	var heads []int // Only the first item of a key may go ahead.
	seen := map[string]bool{}
	for _, i := range failed {
		if key := p.batch[i].Key; key == "" || !seen[key] {
			seen[key], heads = true, append(heads, i)
		}
	}
	rest = slices.Clone(failed)
	var refusal error
	size := min(sampleSize, len(heads))
	for n := range size {
		i := heads[n*(len(heads)-1)/max(size-1, 1)]
		rest = slices.DeleteFunc(rest, func(j int) bool { return j == i })
		p.send(ctx, []int{i})
		if refusal = p.outcomes[i]; refusal == nil || p.down != nil {
			return rest
		}
	}
	if size < len(heads) && !p.Sampler.worked.Swap(false) {
		// The refusal is quoted and not wrapped, since it may be a rejection.
		p.down = relay.Unavailable(fmt.Errorf("each of %d messages tried alone was refused: %s", size, refusal.Error()))
	}
	return rest
}

// TimedOut is the outcome of a round of n items that ran out of time, by
// whoever's clock. It makes the route try a smaller batch. Only an item that was
// alone can be to blame.
func TimedOut(n int, err error) error {
	if !errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%w (%w)", err, context.DeadlineExceeded)
	}
	if n > 1 {
		return relay.Unavailable(err)
	}
	return err
}
