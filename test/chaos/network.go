//go:build linux

package main

import (
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/Shopify/toxiproxy/v2"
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
		stub.Output <- chunk
	}
}

func newLink(upstream string) (*link, error) {
	port, err := loopback.FreePort()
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
