// Package backoff answers the two questions that follow a failure: how long to
// wait before the next try, and how large that try may be.
package backoff

import (
	"context"
	"math"
	"math/rand/v2"
	"time"
)

// Exponential is the wait after the nth failure in a row, counted from 1: about
// first, doubled each time up to limit. Below the limit it varies by a fifth
// either way, so that what failed together does not come back together.
func Exponential(first, limit time.Duration, n int) time.Duration {
	delay := math.Ldexp(float64(first)*(0.8+0.4*rand.Float64()), n-1)
	if delay >= float64(limit) { // as floats, where a large delay cannot overflow
		return limit
	}
	return time.Duration(delay)
}

// Reconnect spaces out the tries at a source that is down. Its limit is low, so
// that delivery goes on within seconds of a repair. The zero value has not failed yet.
type Reconnect struct{ failures int }

// Next counts a failure and returns the wait that follows it.
func (r *Reconnect) Next() time.Duration {
	r.failures++
	return Exponential(50*time.Millisecond, 2*time.Second, r.failures)
}

// Proportional is the wait before the next try at a destination that has been
// failing for the given time: a quarter of that, from 50 ms up to 30 s. A repair
// is thus noticed within a fraction of the outage.
func Proportional(failingFor time.Duration) time.Duration {
	return min(max(failingFor/4, 50*time.Millisecond), 30*time.Second)
}

// Sleep reports whether the whole time passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
