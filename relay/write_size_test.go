package relay_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay"
)

// narrow is a sink that times out on a write of more than its limit of bytes.
type narrow struct {
	recorder
	limit, largest atomic.Int64
	timeout        error
}

func (n *narrow) Write(ctx context.Context, batch []relay.Message) []error {
	var bytes int64
	for _, m := range batch {
		bytes += int64(len(m.Payload))
	}
	if bytes > n.limit.Load() {
		time.Sleep(200 * time.Millisecond)
		return slices.Repeat([]error{n.timeout}, len(batch))
	}
	if size := int64(len(batch)); size > n.largest.Load() {
		n.largest.Store(size)
	}
	return n.recorder.Write(ctx, batch)
}

func TestAWriteThatTimesOutIsRetriedSmallerAndGrowsBack(t *testing.T) {
	timeout := fmt.Errorf("insert: %w", context.DeadlineExceeded)
	for name, timeout := range map[string]error{"failing": timeout, "unavailable": relay.Unavailable(timeout)} {
		t.Run(name, func(t *testing.T) {
			forEachSource(t, func(t *testing.T, f fixture) {
				published := messages("m", 120, 3)
				f.publish(t, published...)
				sink := &narrow{timeout: timeout}
				sink.limit.Store(int64(10 * len(published[0].Payload)))
				r := start(t, relay.Route{Source: f.source(tuning{maxAttempts: 1, batchSize: 100}), Sink: sink})
				sink.await(t, len(published))
				sink.requireOnceInOrder(t, published)
				assert.Greater(t, sink.largest.Load(), int64(1), "only probes got through")
				assert.Zero(t, r.Status()[0].DeadLettered)

				sink.limit.Store(1 << 30)
				f.publish(t, messages("n", 1000, 0)...)
				sink.await(t, len(published)+1000)
				assert.Greater(t, sink.largest.Load(), int64(50))
			})
		})
	}
}

// throttle is a proxy that carries about so many bytes a second from target, and counts them.
func throttle(t *testing.T, target string, rate int) (address string, carried *atomic.Int64) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	carried = &atomic.Int64{}
	var copiers sync.WaitGroup
	copiers.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			upstream, err := net.Dial("tcp", target)
			if err != nil {
				_ = client.Close()
				continue
			}
			copiers.Go(func() {
				defer upstream.Close()
				_, _ = io.Copy(upstream, client)
			})
			copiers.Go(func() {
				defer client.Close()
				_, _ = io.Copy(writerFunc(func(p []byte) (int, error) {
					time.Sleep(time.Duration(len(p)) * time.Second / time.Duration(rate))
					carried.Add(int64(len(p)))
					return client.Write(p)
				}), upstream)
			})
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		copiers.Wait()
	})
	return listener.Addr().String(), carried
}

func TestAStreamIsReadOverASlowLink(t *testing.T) {
	for name, c := range map[string]struct {
		n, size, rate int
		lease         time.Duration
	}{
		"a fetch outlasts AckWait":   {200, 20_000, 400_000, 2 * time.Second},
		"a message outlasts a fetch": {1, 900_000, 170_000, 3 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newStream(t)
			published := messages("m", c.n, 0)
			for i := range published {
				published[i].Payload = make([]byte, c.size)
			}
			s.publish(t, published...)
			address, carried := throttle(t, s.server.Addr(), c.rate)
			source, sink := s.streamSource(tuning{lease: c.lease}), &recorder{}
			source.Servers = []string{address}
			start(t, relay.Route{Source: source, Sink: sink})
			eventually(t, "every message is stored", func() bool {
				return len(slices.Compact(slices.Sorted(slices.Values(ids(sink.stored()))))) == c.n
			})
			t.Logf("carried %d bytes for %d", carried.Load(), c.n*c.size)
		})
	}
}
