package admin

import (
	"math"
	"slices"
	"time"
)

// group is the rows in one state that one scan found in a queue.
type group struct {
	Queue                      string
	State                      state
	N, First, Last             int64
	AgeSeconds, FailingSeconds float64
	// Failure is the time in microseconds and the seq of the latest failure, or nil.
	Failure []int64
	// Weight is how many rows each of them stands for.
	Weight float64
}

// ages are maxima over the rows that were seen, so a row may be seen twice.
type ages struct {
	oldest, oldestReady, failingFor time.Duration
	failure                         []int64 // as in group
}

func (a *ages) include(other ages) {
	a.oldest, a.oldestReady, a.failingFor = max(a.oldest, other.oldest), max(a.oldestReady, other.oldestReady), max(a.failingFor, other.failingFor)
	if slices.Compare(other.failure, a.failure) > 0 {
		a.failure = other.failure
	}
}

func duration(seconds float64) time.Duration { return time.Duration(seconds * float64(time.Second)) }

// tally is what is known of a queue.
type tally struct {
	counts  map[state]float64
	exact   map[state]bool // of a sampled queue
	sampled bool
	ages
	// read, first and last describe the rows that were seen.
	read, first, last int64
}

func (t *tally) add(g group) {
	t.counts[g.State] += float64(g.N) * g.Weight
	t.read, t.first, t.last = t.read+g.N, min(t.first, g.First), max(t.last, g.Last)
	found := ages{failingFor: duration(g.FailingSeconds), failure: g.Failure}
	if g.State != stateScheduled {
		found.oldest = duration(g.AgeSeconds)
	}
	if g.State == stateReady {
		found.oldestReady = found.oldest
	}
	t.include(found)
}

func (t *tally) merge(other *tally) {
	for s, n := range other.counts {
		t.counts[s] += n
	}
	t.include(other.ages)
}

// refine takes a state's count from an index scan, which is a lower bound unless complete.
func (t *tally) refine(s state, found float64, complete bool) {
	if t.exact[s] = complete; complete || found > t.counts[s] {
		t.counts[s] = found
	}
}

func (t *tally) count(s state) Count {
	return Count{N: int64(math.Round(t.counts[s])), Estimate: t.sampled && !t.exact[s]}
}
