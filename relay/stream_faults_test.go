package relay_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/loopback"
	"github.com/postern-outbox/postern/internal/natsserver"
	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/natssink"
)

// silencer is a proxy. Its silence makes the connections made so far drop all
// that is sent, without closing them.
func silencer(t *testing.T, target string) (address string, silence func()) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var era atomic.Int32
	var copiers sync.WaitGroup
	forward := func(to, from net.Conn, born int32) {
		defer to.Close()
		_, _ = io.Copy(writerFunc(func(p []byte) (int, error) {
			if era.Load() != born {
				return len(p), nil
			}
			return to.Write(p)
		}), from)
	}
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
			born := era.Load()
			copiers.Go(func() { forward(client, upstream, born) })
			copiers.Go(func() { forward(upstream, client, born) })
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		copiers.Wait()
	})
	return listener.Addr().String(), func() { era.Add(1) }
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestConnectionsThatGoSilentAreReplaced(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	copies, err := s.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "COPIES"})
	require.NoError(t, err)
	address, silence := silencer(t, s.server.Addr())
	source := s.streamSource(tuning{maxAttempts: 1, lease: 2 * time.Second})
	source.Servers = []string{address}
	into, err := natssink.New(natssink.Config{NATS: source.NATS, Subject: "COPIES"})
	require.NoError(t, err)
	t.Cleanup(func() { _ = into.Close() })
	var writes atomic.Int32
	start(t, relay.Route{Source: source, Sink: afterCommit{into, func() {
		if writes.Add(1) == 1 {
			silence()
		}
	}}})

	for round := range 2 {
		s.publish(t, messages(fmt.Sprint(round), 10, 2)...)
		eventually(t, "all are copied", func() bool {
			info, err := copies.Info(t.Context())
			return err == nil && int(info.State.Msgs) == 10*(round+1) && s.remaining(t) == 0
		})
	}
	require.Empty(t, s.deadLetters(t))
}

func TestTheRouteOutlivesItsConsumersLeader(t *testing.T) {
	t.Parallel()
	ports, routes := make([]int, 3), ""
	for i := range ports {
		var err error
		ports[i], err = loopback.FreePort()
		require.NoError(t, err)
		routes += fmt.Sprintf(",nats://127.0.0.1:%d", ports[i])
	}
	nodes, urls := map[string]*natsserver.Server{}, ""
	s := &stream{}
	for i, port := range ports {
		node, err := natsserver.Start(natsserver.Config{Options: func(o *server.Options) {
			o.ServerName, o.Routes = fmt.Sprint("n", i), server.RoutesFromStr(routes[1:])
			o.Cluster = server.ClusterOpts{Name: "test", Host: "127.0.0.1", Port: port}
		}})
		require.NoError(t, err)
		t.Cleanup(func() { _ = node.Close() })
		nodes[fmt.Sprint("n", i)], urls = node, urls+","+node.URL()
		s.nats.Servers = append(s.nats.Servers, node.Addr())
	}
	conn, err := nats.Connect(urls[1:])
	require.NoError(t, err)
	t.Cleanup(conn.Close)
	s.js, err = jetstream.New(conn)
	require.NoError(t, err)
	replicated := ordersStream
	replicated.Replicas = 3
	eventually(t, "the cluster has formed", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := s.js.CreateStream(ctx, replicated)
		return err == nil
	})
	published := messages("m", 1000, 0)
	s.publish(t, published...)

	resume := make(chan struct{})
	sink := &recorder{}
	sink.before = func(ctx context.Context, _ []relay.Message) {
		if len(sink.stored()) >= 100 {
			select {
			case <-resume:
			case <-ctx.Done():
			}
		}
	}
	start(t, relay.Route{Source: s.source(tuning{batchSize: 20, lease: 2 * time.Second}), Sink: sink})
	sink.await(t, 100)
	nodes[s.consumer(t).Cluster.Leader].Stop()
	close(resume)
	eventually(t, "every message is stored", func() bool {
		distinct := map[string]bool{}
		for _, m := range sink.stored() {
			distinct[m.ID] = true
		}
		return len(distinct) == len(published)
	})
}
