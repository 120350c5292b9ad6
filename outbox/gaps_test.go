package outbox

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAKeyGoesOnIfItsFailedMessageNeverComesAgain(t *testing.T) {
	var gs gaps
	failedAt := time.Now()
	gs.settle([]Message{{Queue: "q", Key: "k", ID: "1"}}, errors.New("down"), failedAt)

	next := []Message{{Queue: "q", Key: "k", ID: "2"}}
	admitted, _ := gs.admit(next, failedAt.Add(republishWithin-time.Second))
	require.Empty(t, admitted)
	admitted, _ = gs.admit(next, failedAt.Add(republishWithin+time.Second))
	require.Equal(t, next, admitted)
	require.Empty(t, gs.byKey)
}
