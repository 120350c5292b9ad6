package subscriber

import (
	"time"

	"github.com/postern-outbox/postern/internal/backoff"
)

// RetryPolicy decides what follows a failure: another attempt after delay, or
// with retry false the dead letters. attempt is the one that failed, from 1.
// [Config.MaxAttempts] applies first.
type RetryPolicy func(attempt int, err error) (delay time.Duration, retry bool)

// NoRetry sends a message to the dead letters at its first failure.
func NoRetry() RetryPolicy {
	return func(int, error) (time.Duration, bool) { return 0, false }
}

// Constant always waits for delay.
func Constant(delay time.Duration) RetryPolicy {
	return func(int, error) (time.Duration, bool) { return delay, true }
}

// Linear waits for step, twice step, and so on up to limit.
func Linear(step, limit time.Duration) RetryPolicy {
	return func(attempt int, _ error) (time.Duration, bool) {
		return capped(float64(step)*float64(attempt), limit), true
	}
}

// Exponential waits for about first, and doubles that up to limit. Each delay
// below the limit varies by a fifth either way, so that messages that failed
// together do not come back together.
func Exponential(first, limit time.Duration) RetryPolicy {
	return func(attempt int, _ error) (time.Duration, bool) {
		return backoff.Exponential(first, limit, attempt), true
	}
}

// capped compares as floats, where a large delay cannot overflow.
func capped(delay float64, limit time.Duration) time.Duration {
	if delay >= float64(limit) {
		return limit
	}
	return time.Duration(delay)
}
