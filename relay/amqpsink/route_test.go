//go:build unix

package amqpsink_test

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testqueue"
)

// backlogWaitsForAFullQueue has a consumer make room only after the route has
// been refused, so that refusals and successes take turns.
func backlogWaitsForAFullQueue(t *testing.T, r rabbit) {
	const backlog, room = 8, 2
	r.declare(t, "narrow", amqp.Table{"x-max-length": int32(room), "x-overflow": "reject-publish"})
	outbox := testqueue.New(t)
	outbox.Fill("narrow", backlog, 0)
	sink := &refusalSignal{Sink: open(t, r.url+"?exchange=amq.topic"), refused: make(chan struct{}, 1)}
	route, err := relay.New(relay.Config{Logger: slog.New(slog.DiscardHandler), Routes: []relay.Route{{
		Sink: sink,
		Source: relay.QueueSource{Broker: outbox.Broker, Subscriber: subscriber.Config{
			Queue: "narrow", MaxAttempts: 1, Retry: subscriber.Constant(10 * time.Millisecond),
		}},
	}}})
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan error, 1)
	go func() { stopped <- route.Run(ctx) }()
	defer func() {
		stop()
		assert.NoError(t, <-stopped)
	}()

	for taken, deadline := 0, time.Now().Add(2*time.Minute); taken < backlog; taken += len(r.take(t, "narrow")) {
		select {
		case <-sink.refused:
		case <-time.After(time.Second): // The last messages meet no refusal.
		}
		require.Zero(t, outbox.Queue("narrow").Dead.N, "dead letters")
		require.True(t, time.Now().Before(deadline), "only %d messages arrived", taken)
	}
}

// refusalSignal tells of each write that was not stored in full.
type refusalSignal struct {
	relay.Sink
	refused chan struct{}
}

func (s *refusalSignal) Write(ctx context.Context, batch []relay.Message) []error {
	outcomes := s.Sink.Write(ctx, batch)
	if errors.Join(outcomes...) != nil {
		select {
		case s.refused <- struct{}{}:
		default:
		}
	}
	return outcomes
}
