//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/postern-outbox/postern/internal/loopback"
	"github.com/postern-outbox/postern/test/chaos/check"
)

const (
	natsRole   = "nats"
	natsNodes  = 3
	streamName = "CHAOS"
	// ballastSubject carries the harness's own probes, and what fills the stream.
	ballastSubject = "ballast"
	// duplicateWindow outlasts every fault. A node that starts reads all of it, so a longer one slows the run.
	duplicateWindow = 5 * time.Minute
)

// natsConfig is a node's configuration. Clients that learned the nodes' own addresses would get round the proxies.
const natsConfig = `server_name: %q
listen: %q
jetstream { store_dir: %q }
cluster { name: chaos, listen: %q, routes: [%s], no_advertise: true }
`

// runNATS is a node's process. It is not embedded in the harness, so that it can be killed.
func runNATS(ctx context.Context, configFile string) error {
	opts, err := server.ProcessConfigFile(configFile)
	if err != nil {
		return err
	}
	opts.NoSigs, opts.Logtime = true, true
	s, err := server.NewServer(opts)
	if err != nil {
		return err
	}
	s.ConfigureLogger()
	s.Start()
	<-ctx.Done()
	s.Shutdown()
	s.WaitForShutdown()
	return nil
}

// cluster is three JetStream nodes with one stream on all of them.
type cluster struct {
	nodes   []*process
	addrs   []string
	dir     string
	conn    *nats.Conn
	js      jetstream.JetStream
	network network
	// refusals counts the relays' messages that were seen to be refused for lack of room.
	refusals atomic.Int64
}

// streamConfig refuses messages beyond maxMessages. With -1 there is no limit.
func streamConfig(maxMessages int64) jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name: streamName, Subjects: []string{relayQueue, ballastSubject}, Replicas: natsNodes,
		Storage: jetstream.FileStorage, Discard: jetstream.DiscardNew, Duplicates: duplicateWindow, MaxMsgs: maxMessages,
	}
}

// start runs binary as each node, or with none the server that is linked in.
func (c *cluster) start(ctx context.Context, dir, binary string, died func(error)) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	ports := make([]int, 2*natsNodes)
	for i := range ports {
		if ports[i], err = ownPort(); err != nil {
			return err
		}
	}
	c.dir = filepath.Join(dir, "jetstream")
	var routes []string
	for _, port := range ports[natsNodes:] {
		routes = append(routes, strconv.Quote("nats://"+loopback.Addr(port)))
	}
	for i := range natsNodes {
		name := fmt.Sprint("nats-", i)
		file := filepath.Join(dir, name+".conf")
		config := fmt.Appendf(nil, natsConfig,
			name, loopback.Addr(ports[i]), filepath.Join(c.dir, name), loopback.Addr(ports[natsNodes+i]), strings.Join(routes, ", "))
		if err := os.WriteFile(file, config, 0o600); err != nil {
			return err
		}
		node := &process{name: name, dir: dir, argv: []string{self, natsRole, file}, died: died}
		if binary != "" {
			node.argv = []string{binary, "--config", file}
		}
		c.nodes, c.addrs = append(c.nodes, node), append(c.addrs, loopback.Addr(ports[i]))
		if err := node.start(); err != nil {
			return err
		}
	}
	c.conn, err = nats.Connect(strings.Join(c.addrs, ","), nats.RetryOnFailedConnect(true), nats.MaxReconnects(-1), nats.CustomInboxPrefix("_HARNESS"),
		nats.ReconnectWait(50*time.Millisecond), nats.ReconnectBufSize(-1), nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}))
	if err != nil {
		return err
	}
	if c.js, err = jetstream.New(c.conn); err != nil {
		return err
	}
	return c.limitStream(ctx, -1)
}

// askNATS is [eventually] with a limit on each try: without a leader, a request gets no answer at all.
func askNATS(ctx context.Context, what string, try func(context.Context) error) error {
	return eventually(ctx, what, func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		return try(ctx)
	})
}

func (c *cluster) limitStream(ctx context.Context, maxMessages int64) error {
	return askNATS(ctx, "the stream's configuration", func(ctx context.Context) error {
		_, err := c.js.CreateOrUpdateStream(ctx, streamConfig(maxMessages))
		return err
	})
}

// awaitWritable waits until the stream stores a message.
func (c *cluster) awaitWritable(ctx context.Context) error {
	return askNATS(ctx, "the stream to take a message", func(ctx context.Context) error {
		_, err := c.js.Publish(ctx, ballastSubject, nil, jetstream.WithRetryAttempts(0))
		return err
	})
}

// awaitHealthy waits until the stream has a leader and all its replicas are current.
func (c *cluster) awaitHealthy(ctx context.Context) (stream jetstream.Stream, err error) {
	err = askNATS(ctx, "the stream's replicas", func(ctx context.Context) error {
		if stream, err = c.js.Stream(ctx, streamName); err != nil {
			return err
		}
		peers := stream.CachedInfo().Cluster
		if peers == nil || peers.Leader == "" || len(peers.Replicas) < natsNodes-1 ||
			slices.ContainsFunc(peers.Replicas, func(p *jetstream.PeerInfo) bool { return !p.Current }) {
			return errors.New("one is missing or behind")
		}
		return nil
	})
	return stream, err
}

func (c *cluster) info(ctx context.Context) (*jetstream.StreamInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	stream, err := c.js.Stream(ctx, streamName)
	if err != nil {
		return nil, err
	}
	return stream.CachedInfo(), nil
}

// read returns what the stream holds. It is read once, after the last fault, so a
// message that was stored and then vanished counts as lost.
func (c *cluster) read(ctx context.Context) ([]check.Delivery, error) {
	stream, err := c.awaitHealthy(ctx)
	if err != nil {
		return nil, err
	}
	state := stream.CachedInfo().State
	if state.FirstSeq > 1 {
		return nil, fmt.Errorf("the stream has discarded its first %d messages", state.FirstSeq-1)
	}
	var copies []check.Delivery
	var read uint64
	var at check.Moment
	err = askNATS(ctx, "the stream's messages", func(ctx context.Context) error {
		consumer, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
			AckPolicy: jetstream.AckNonePolicy, DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: read + 1,
			Replicas: 1, MemoryStorage: true,
		})
		if err != nil {
			return err
		}
		messages, err := consumer.Messages(jetstream.PullMaxMessages(5000))
		if err != nil {
			return err
		}
		defer messages.Stop()
		for delivered := uint64(1); read < state.LastSeq; delivered++ {
			m, err := messages.Next(jetstream.NextMaxWait(5 * time.Second))
			if err != nil {
				return err
			}
			meta, err := m.Metadata()
			if err != nil || meta.Sequence.Consumer != delivered {
				return errors.Join(errors.New("the reader missed a message"), err)
			}
			if read, at = meta.Sequence.Stream, max(at+1, check.At(meta.Timestamp)); m.Subject() != ballastSubject {
				copies = append(copies, check.Delivery{
					ID: parseID(m.Headers().Get("Postern-Id")), Sum: checksum(m.Subject(), m.Headers().Get("Postern-Key"), m.Data()),
					To: check.Stream, At: at, Succeeded: true,
				})
			}
		}
		return nil
	})
	return copies, err
}

// parseID returns -1, which no message has, for text that is no id.
func parseID(text string) int {
	id, err := strconv.Atoi(text)
	if err != nil {
		return -1
	}
	return id
}

func (c *cluster) close() {
	c.network.close()
	if c.conn != nil {
		c.conn.Close()
	}
	for _, node := range c.nodes {
		_ = node.end(syscall.SIGKILL)
	}
	_ = os.RemoveAll(c.dir)
}
