package subscriber_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/subscriber"
)

func TestStopAtARandomMomentLosesAndRepeatsNothing(t *testing.T) {
	for seed := range uint64(4) {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			r := newRig(t)
			r.publish("", "stubborn")
			r.publish("", numbered("m", 1500)...)
			r.publish("k", numbered("k", 1500)...)
			stopAt := rand.New(rand.NewPCG(seed, 0)).Int64N(2500) + 100
			stubborn, moment := newBlocker(), make(chan struct{})
			defer close(stubborn.opened)
			var seen journal
			var calls atomic.Int64
			s := r.start(subscriber.Config{
				Lease: never, FlushWait: never, ShutdownTimeout: 10 * time.Second,
				Handler: func(ctx context.Context, m *subscriber.Message) error {
					if m.ID == "stubborn" {
						return stubborn.handle(context.WithoutCancel(ctx), m)
					}
					if calls.Add(1) == stopAt {
						close(moment)
					}
					return seen.handle(ctx, m)
				},
			})
			receive(t, moment)
			require.ErrorIs(t, s.stop(), subscriber.ErrShutdownTimeout)
			require.Equal(t, 3001-len(seen.list()), r.remaining())
			require.Zero(t, scalar[int](r, `SELECT sum(attempts + crashes) FROM @schema@.messages`))

			// With leases of an hour, this ends only if everything was released.
			r.drain(subscriber.Config{Handler: seen.handle})
			require.Len(t, seen.list(), 3001)
			require.Equal(t, numbered("k", 1500), slices.DeleteFunc(seen.list(), func(id string) bool { return id[0] != 'k' }))
		})
	}
}

func TestStopLetsAHandlerFinish(t *testing.T) {
	r := newRig(t)
	r.publish("", "running", "waiting")
	held := newBlocker()
	s := r.start(subscriber.Config{Handler: held.handle, Workers: 1, ShutdownTimeout: never})
	receive(t, held.started)
	stopped := make(chan error)
	go func() { stopped <- s.stop() }()
	require.Equal(t, []string{"waiting"}, s.await(subscriber.Released, 1))
	close(held.opened)
	require.NoError(t, receive(t, stopped))
	require.Equal(t, []string{"running"}, s.await(subscriber.Succeeded, 1))
}

func TestHandlerThatSucceedsAsItsContextEndsIsNoTimeout(t *testing.T) {
	for name, want := range map[string]error{"succeeds": nil, "fails": subscriber.ErrShutdownTimeout} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.publish("", "last")
			held := newBlocker()
			s := r.start(subscriber.Config{ShutdownTimeout: 10 * time.Second, Handler: func(ctx context.Context, m *subscriber.Message) error {
				if err := held.handle(ctx, m); want != nil {
					return err
				}
				time.Sleep(50 * time.Millisecond) // Its commit.
				return nil
			}})
			receive(t, held.started)
			require.Equal(t, want, s.stop())
			require.Equal(t, want != nil, r.remaining() == 1)
		})
	}
}

func TestMessageThatIsHeldBackDoesNotWaitOutAStoppedSubscribersLease(t *testing.T) {
	r := newRig(t)
	const publish = `SELECT @schema@.publish('jobs', '', id => 'a', key => 'k', dedup_key => 'd')`
	r.exec(publish)
	duplicate := r.publishOpen("")
	_, err := duplicate.Exec(t.Context(), r.schema.Render(publish))
	require.NoError(t, err)
	first := r.start(subscriber.Config{Handler: succeed, Lease: never})
	r.until(`SELECT held_since IS NOT NULL FROM @schema@.messages`)
	require.NoError(t, first.stop())

	require.NoError(t, duplicate.Commit(t.Context()))
	require.Equal(t, []string{"a"}, r.start(subscriber.Config{Handler: succeed}).await(subscriber.Succeeded, 1))
}
