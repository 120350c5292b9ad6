package backoff_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/backoff"
)

func TestExponentialDoublesUpToItsLimit(t *testing.T) {
	require.InEpsilon(t, time.Second, backoff.Exponential(time.Second, time.Hour, 1), 0.2)
	require.InEpsilon(t, 8*time.Second, backoff.Exponential(time.Second, time.Hour, 4), 0.2)
	require.Equal(t, time.Hour, backoff.Exponential(time.Second, time.Hour, 5000))
}

func TestSizeSettlesUnderTheLimitAndGrowsBack(t *testing.T) {
	const full, limit = 2000, 100 * time.Millisecond
	var size backoff.Size
	run := func(each time.Duration) (timeouts int) {
		for range 50 {
			n := size.Of(full)
			if took := time.Duration(n) * each; took > limit {
				size.TimedOut(n, limit)
				timeouts++
			} else {
				size.Succeeded(n, took)
			}
		}
		return timeouts
	}
	require.Equal(t, 3, run(time.Millisecond))
	require.EqualValues(t, 62, size.Of(full))
	require.Zero(t, run(time.Microsecond))
	require.EqualValues(t, full, size.Of(full))

	run(time.Hour)
	require.EqualValues(t, 1, size.Of(full))
}

func TestSizeGrowsBackAfterATryThatWasCancelledEarly(t *testing.T) {
	const full = 2000
	var size backoff.Size
	size.TimedOut(full, time.Millisecond)
	for range 300 {
		n := size.Of(full)
		size.Succeeded(n, time.Duration(n)*10*time.Microsecond)
	}
	require.EqualValues(t, full, size.Of(full))
}
