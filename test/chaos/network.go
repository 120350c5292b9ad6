//go:build linux

package main

import (
	"errors"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/Shopify/toxiproxy/v2"
	"github.com/Shopify/toxiproxy/v2/stream"
	"github.com/Shopify/toxiproxy/v2/toxics"
	"github.com/rs/zerolog"

	"github.com/postern-outbox/postern/internal/loopback"
)

// link is the path from one client to one server, through toxiproxy.
type link struct {
	proxy             *toxiproxy.Proxy
	addr              string
	requests, replies *valve

	mu       sync.Mutex
	upstream string // empty while there is no server
	cut      bool
}

// valve is a toxic that stays in place and is steered from outside. Adding and
// removing toxics waits for every connection, which a frozen client can block.
type valve struct {
	delay    atomic.Int64 // nanoseconds
	rate     atomic.Int64 // bytes per second for each connection, or 0 for no limit
	dropping atomic.Bool
}

func init() { toxics.Register("valve", new(valve)) }

// GetBufferSize lets a delay apply to many chunks at once, as on a long wire.
func (*valve) GetBufferSize() int { return 1024 }

// Pipe carries one direction of one connection.
func (v *valve) Pipe(stub *toxics.ToxicStub) {
	defer stub.Close()
	broken := false // a stream with a hole in it never resumes
	for chunk := range stub.Input {
		if broken = broken || v.dropping.Load(); broken {
			continue
		}
		time.Sleep(time.Duration(v.delay.Load()) - time.Since(chunk.Timestamp))
		v.pass(chunk, stub.Output)
	}
}

// pass lets a chunk through at the valve's rate, in pieces, so that a narrow link is never a silent one.
func (v *valve) pass(chunk *stream.StreamChunk, output chan<- *stream.StreamChunk) {
	const piece = 8 << 10
	for rest := chunk.Data; len(rest) > 0; {
		n := len(rest)
		if rate := v.rate.Load(); rate > 0 {
			n = min(n, piece)
			time.Sleep(time.Duration(n) * time.Second / time.Duration(rate))
		}
		output <- &stream.StreamChunk{Data: rest[:n], Timestamp: chunk.Timestamp}
		rest = rest[n:]
	}
}

// portsGiven holds every result of ownPort.
var portsGiven sync.Map

// ownPort returns a port for a link or a node, which gives it up while it is down. So it
// lies below those of [loopback.FreePort], lest a new standby or pooler take it meanwhile.
func ownPort() (port int, err error) {
	const first, count = 10_000, 10_000
	for range 100 {
		port = first + rand.IntN(count)
		if _, given := portsGiven.LoadOrStore(port, true); given {
			continue
		}
		var l net.Listener
		if l, err = net.Listen("tcp", loopback.Addr(port)); err == nil {
			return port, l.Close()
		}
	}
	return 0, errors.Join(errors.New("found no free port"), err)
}

func newLink(upstream string) (*link, error) {
	port, err := ownPort()
	if err != nil {
		return nil, err
	}
	l := &link{addr: loopback.Addr(port), upstream: upstream}
	l.proxy = toxiproxy.NewProxy(toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop()), l.addr, l.addr, upstream)
	for direction, field := range map[string]**valve{"upstream": &l.requests, "downstream": &l.replies} {
		toxic, err := l.proxy.Toxics.AddToxicJson(strings.NewReader(`{"type": "valve", "stream": "` + direction + `"}`))
		if err != nil {
			return nil, err
		}
		*field = toxic.Toxic.(*valve)
	}
	return l, l.proxy.Start()
}

// lead points the link at another server, which closes its connections.
func (l *link) lead(upstream string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.upstream = upstream
	return l.apply()
}

// setCut closes the link's connections and refuses new ones, or ends that.
func (l *link) setCut(cut bool) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cut = cut
	return l.apply()
}

func (l *link) apply() error {
	return l.proxy.Update(&toxiproxy.Proxy{Listen: l.addr, Upstream: l.upstream, Enabled: !l.cut && l.upstream != ""})
}

// route is one client's links to the nodes of one service.
type route []*link

// hosts lists the links' addresses as a URL does.
func (r route) hosts() string {
	addrs := make([]string, len(r))
	for i, l := range r {
		addrs[i] = l.addr
	}
	return strings.Join(addrs, ",")
}

// network is every client's route to one service.
type network []route

func (n *network) addRoute(upstreams ...string) (route, error) {
	var r route
	defer func() { *n = append(*n, r) }() // even a partial route has to be closed
	for _, upstream := range upstreams {
		l, err := newLink(upstream)
		if err != nil {
			return nil, err
		}
		r = append(r, l)
	}
	return r, nil
}

func (n network) close() {
	for _, r := range n {
		for _, l := range r {
			l.proxy.Stop()
		}
	}
}
