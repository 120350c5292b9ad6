package subscriber_test

import (
	"context"
	"fmt"
	"hash/crc32"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/subscriber"
)

func TestKeysKeepOrderThroughFailuresAndSubscribers(t *testing.T) {
	r := newRig(t)
	const keys, perKey = 12, 150
	var mu sync.Mutex
	busy, done := map[string]bool{}, map[string][]string{}
	finished := make(chan struct{}, keys*perKey)
	handler := func(_ context.Context, m *subscriber.Message) error {
		mu.Lock()
		assert.False(t, busy[m.Key], "two calls at once for %s", m.Key)
		busy[m.Key] = true
		mu.Unlock()
		luck := crc32.ChecksumIEEE(fmt.Append(nil, m.ID, m.Attempt)) % 40
		if luck == 1 {
			time.Sleep(time.Millisecond) // a slow handler, not a wait
		}
		mu.Lock()
		defer mu.Unlock()
		busy[m.Key] = false
		if luck == 0 {
			return errBoom
		}
		done[m.Key] = append(done[m.Key], m.ID)
		finished <- struct{}{}
		return nil
	}
	for _, leaseSize := range []int{0, 3, 50} {
		r.start(subscriber.Config{Handler: handler, LeaseSize: leaseSize, Retry: subscriber.Constant(5 * time.Millisecond), PollInterval: never})
	}
	var publishers sync.WaitGroup
	for _, key := range numbered("k", keys) {
		publishers.Go(func() {
			for ids := numbered(key, perKey); len(ids) > 0; ids = ids[3:] {
				_, err := r.publisher.Publish(t.Context(), r.pool, jobs(key, ids[:3]...)...)
				assert.NoError(t, err)
			}
		})
	}
	publishers.Wait()
	for range keys * perKey {
		receive(t, finished)
	}
	mu.Lock()
	defer mu.Unlock()
	for _, key := range numbered("k", keys) {
		require.Equal(t, numbered(key, perKey), done[key])
	}
}

func TestKeyStaysBlockedThroughItsBackoff(t *testing.T) {
	r := newRig(t)
	r.publish("k", "head", "second")
	var calls journal
	cfg := subscriber.Config{Retry: subscriber.Constant(never), PollInterval: 20 * time.Millisecond}
	cfg.Handler = func(ctx context.Context, m *subscriber.Message) error {
		if calls.add(m.ID); m.ID == "head" {
			return failFirst(ctx, m)
		}
		return nil
	}
	for range 3 {
		r.start(cfg)
	}
	r.until(`SELECT EXISTS (SELECT FROM @schema@.waiting_keys WHERE due_at > now())`)
	r.publish("k", "third")
	r.publish("other", "other")
	r.until(`SELECT count(*) = 3 AND bool_and(parked) FROM @schema@.messages`)
	require.Equal(t, []string{"head", "other"}, calls.list())

	r.exec(`UPDATE @schema@.waiting_keys SET due_at = (SELECT @schema@._take_turn('jobs'))`)
	r.until(`SELECT NOT EXISTS (SELECT FROM @schema@.messages) AND NOT EXISTS (SELECT FROM @schema@.waiting_keys)`)
	require.Equal(t, []string{"head", "other", "head", "second", "third"}, calls.list())
}

func TestFailureInABatchReleasesTheRestOfItsKey(t *testing.T) {
	r := newRig(t)
	r.publish("k", "a", "b", "c")
	r.publish("j", "d")
	var batches journal
	r.drain(subscriber.Config{Retry: subscriber.Constant(0), BatchHandler: func(ctx context.Context, batch []*subscriber.Message) []error {
		errs, seen := make([]error, len(batch)), ""
		for i, m := range batch {
			if seen += fmt.Sprint(m.ID, m.Attempt); m.ID == "b" {
				errs[i] = failFirst(ctx, m)
			}
		}
		batches.add(seen)
		return errs
	}})
	require.Equal(t, []string{"a1b1c1d1", "b2c1"}, batches.list())
}

func TestLateCommitWaitsForALaterMessageOfItsKey(t *testing.T) {
	r := newRig(t)
	late := r.publishOpen("k", "late")
	r.publish("k", "early")
	holder := newBlocker()
	first := r.start(subscriber.Config{Handler: holder.handle, Workers: 1, LeaseSize: 1})
	receive(t, holder.started)
	r.publish("", "filler") // takes the first subscriber's last room
	r.until(`SELECT count(*) = 2 FROM @schema@.leases`)
	require.NoError(t, late.Commit(t.Context()))

	var seen journal
	r.start(subscriber.Config{Handler: seen.handle})
	r.until(`SELECT parked FROM @schema@.messages WHERE id = 'late'`)
	require.Empty(t, seen.list())
	close(holder.opened)
	first.await(subscriber.Succeeded, 2)
	r.until(`SELECT NOT EXISTS (SELECT FROM @schema@.messages)`)
}

func TestWaitingKeyHoldsUpNoOther(t *testing.T) {
	for name, c := range map[string]struct {
		backlog, unparked int // the other key must not wait until the whole backlog is parked
		head              subscriber.Handler
	}{
		"in backoff": {500_000, 100_000, failFirst},
		"running":    {20_000, -1, newBlocker().handle},
		"slow":       {20_000, -1, func(context.Context, *subscriber.Message) error { time.Sleep(20 * time.Millisecond); return nil }},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.exec(fmt.Sprintf(`INSERT INTO @schema@.messages (created_at, queue, id, key, payload)
				SELECT now(), 'jobs', n, 'k', '' FROM generate_series(1, %d) n`, c.backlog))
			r.publish("other", "other")
			served := make(chan struct{})
			r.start(subscriber.Config{
				Retry: subscriber.Constant(never), ShutdownTimeout: time.Second,
				Handler: func(ctx context.Context, m *subscriber.Message) error {
					if m.Key == "k" {
						return c.head(ctx, m)
					}
					close(served)
					return nil
				},
			})
			receive(t, served)
			require.Greater(t, scalar[int](r, `SELECT count(*) FROM @schema@.messages WHERE NOT parked`), c.unparked)
		})
	}
}

func TestDeadLetterHoldsItsKeyOnlyWhenAsked(t *testing.T) {
	for name, c := range map[string]struct {
		hold bool
		mend func(*broker.Broker, context.Context, broker.DeadFilter) (int64, error)
		want []string
	}{
		"goes on":  {false, (*broker.Broker).Redrive, []string{"next", "last", "bad"}},
		"redriven": {true, (*broker.Broker).Redrive, []string{"bad", "next", "last"}},
		"purged":   {true, (*broker.Broker).PruneDead, []string{"next", "last"}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.publish("k", "bad", "next")
			var rejected atomic.Bool
			var seen journal
			cfg := subscriber.Config{HoldKeys: c.hold, Handler: func(ctx context.Context, m *subscriber.Message) error {
				if !rejected.Swap(true) {
					return subscriber.Reject(errBoom)
				}
				return seen.handle(ctx, m)
			}}
			r.drain(cfg)
			r.publish("k", "last")
			r.drain(cfg)
			require.Equal(t, c.hold, len(seen.list()) == 0)
			_, err := c.mend(r.broker(r.pool, ""), t.Context(), broker.DeadFilter{Queue: rigQueue})
			require.NoError(t, err)
			r.drain(cfg)
			require.Equal(t, c.want, seen.list())
		})
	}
}
