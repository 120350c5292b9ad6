package streamsource

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheLastRoomGoesAtOneFetchPerFailure(t *testing.T) {
	w := window{maxBytes: 1000, maxPending: 100, count: 74}
	fetched := func() bool {
		allowed := w.tryStretch()
		w.stretch = false
		return allowed
	}
	require.True(t, fetched())
	require.True(t, fetched())

	w.count = 75
	require.False(t, fetched())
	w.failed = true
	require.True(t, fetched())
	require.False(t, fetched())

	w.count, w.bytes = 1, 1500
	require.False(t, fetched())
}
