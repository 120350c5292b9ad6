package subscriber_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/subscriber"
)

// pausingOn returns a handler that asks for a pause for the messages whose id starts with "p".
func pausingOn(_ context.Context, m *subscriber.Message) error {
	if m.ID[0] == 'p' {
		return subscriber.Pause(0, errBoom)
	}
	return nil
}

func TestMessagesThatAlwaysPauseHoldUpNoOther(t *testing.T) {
	for name, paused := range map[string][]string{"one": {"p"}, "several": numbered("p", 3)} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			for _, id := range paused {
				r.publish(id, id)
			}
			s := r.start(subscriber.Config{Handler: pausingOn, MaxAttempts: 1, PollInterval: never})
			s.await(subscriber.Released, len(paused)+4)
			require.Equal(t, errBoom, receive(t, s.stalls))
			r.untilAsleep()

			r.publish("", numbered("m", 100)...)
			require.ElementsMatch(t, numbered("m", 100), s.await(subscriber.Succeeded, 100))
			require.NoError(t, s.stop())
			require.Equal(t, len(paused), scalar[int](r, `SELECT count(*) FROM @schema@.messages WHERE attempts = 0 AND last_error = '`+errBoom.Error()+`'`))
		})
	}
}

func TestAStallEndsWhenItsMessagesAreGone(t *testing.T) {
	r := newRig(t)
	r.publish("", numbered("p", 3)...)
	s := r.start(subscriber.Config{Handler: pausingOn})
	require.Error(t, receive(t, s.stalls))
	r.exec(`DELETE FROM @schema@.messages`)
	require.NoError(t, receive(t, s.stalls))
}

func TestAStallEndsWithItsSubscriber(t *testing.T) {
	r := newRig(t)
	r.publish("", "p")
	s := r.start(subscriber.Config{Handler: pausingOn})
	require.Error(t, receive(t, s.stalls))
	require.NoError(t, s.stop())
	require.Len(t, s.stalls, 1)
	require.NoError(t, <-s.stalls)
}

func TestGivingUpEndsAPause(t *testing.T) {
	r := newRig(t)
	r.publish("", numbered("p", 3)...)
	r.drain(subscriber.Config{Handler: pausingOn, GiveUpAfter: 500 * time.Millisecond})
	require.Equal(t, 3, scalar[int](r, `SELECT count(*) FROM @schema@.dead_letters WHERE error LIKE 'gave up after 500ms: %'`))
}
