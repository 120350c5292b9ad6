package subscriber

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestGapBetweenProbesRunsFromTheLastOnesStart(t *testing.T) {
	nextProbe := func(began time.Time, atLeast time.Duration) time.Time {
		e, probe := &engine{}, &delivery{}
		e.paused, e.probe, e.probeAt, e.pauseCause = true, probe, began, nil
		for range 10 {
			e.probeDelay.Next()
		}
		e.considerPause(probe, verdict{outcome: Released, pause: true, delay: atLeast})
		return e.probeAt
	}
	now := time.Now()
	longAgo := now.Add(-time.Minute)
	require.GreaterOrEqual(t, nextProbe(now, 0).Sub(now), 2*time.Second, "a quick probe is followed by the whole gap")
	require.LessOrEqual(t, time.Until(nextProbe(longAgo, 0)), time.Duration(0), "one that timed out is followed by none")
	require.GreaterOrEqual(t, nextProbe(longAgo, time.Hour).Sub(now), time.Hour, "but for what the handler asked")
}
