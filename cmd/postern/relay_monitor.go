package main

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/pflag"

	"github.com/postern-outbox/postern/broker/dashboard"
	"github.com/postern-outbox/postern/broker/metrics"
	"github.com/postern-outbox/postern/broker/tracing"
	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/telemetry"
)

// relayMonitor is what lets a relay be watched: metrics, probes, traces and the
// dashboard. What was not asked for costs nothing.
type relayMonitor struct {
	address   string
	dashboard dashboardFlags

	sites []relaySite
	stops []func()
}

type relaySite struct {
	what, address string
	handler       http.Handler
}

func (m *relayMonitor) addFlags(flags *pflag.FlagSet) {
	flags.StringVar(&m.address, "http", "", "`address` for /metrics, /healthz and /readyz, such as :9090")
	flags.StringVar(&m.dashboard.address, "dashboard", "", "`address` for the dashboard, such as 127.0.0.1:7678")
	m.dashboard.add(flags, "dashboard-")
}

// newRelay is relay.New with the monitor attached. It opens no port.
func (m *relayMonitor) newRelay(config relay.Config, databases []*sourceDatabase) (r *relay.Relay, err error) {
	config.Routes = slices.Clone(config.Routes)
	if err := m.trace(config); err != nil {
		return nil, err
	}
	if m.address == "" {
		r, err = relay.New(config)
	} else {
		r, err = m.measure(config, databases)
	}
	if err != nil || m.dashboard.address == "" {
		return r, err
	}
	cfg := dashboard.Config{Routes: func() (routes []dashboard.Route) {
		for _, s := range r.Status() {
			routes = append(routes, dashboard.Route{
				Name: s.Name, State: string(s.State), Reason: s.Reason, Since: s.Since, Delivered: s.Delivered, Retried: s.Retried, DeadLettered: s.DeadLettered,
			})
		}
		return routes
	}}
	for _, db := range databases {
		cfg.Outboxes = append(cfg.Outboxes, dashboard.Outbox{
			Name: outboxName(db.pool, db.settings.Schema), Pool: db.pool, Schema: db.settings.Schema, ListenURL: db.settings.ListenURL,
		})
	}
	handler, err := m.dashboard.handler(cfg)
	m.sites = append(m.sites, relaySite{"the dashboard", m.dashboard.address, handler})
	return r, err
}

func (m *relayMonitor) trace(config relay.Config) error {
	provider, stop, err := tracerFromEnvironment(config.Logger)
	if provider == nil {
		return err
	}
	m.stops = append(m.stops, stop)
	for i, route := range config.Routes {
		config.Routes[i].Sink = telemetry.TraceSink(route.Name, route.Sink, tracing.Config{TracerProvider: provider})
	}
	return nil
}

func (m *relayMonitor) measure(config relay.Config, databases []*sourceDatabase) (*relay.Relay, error) {
	if _, _, err := net.SplitHostPort(m.address); err != nil {
		return nil, fmt.Errorf("--http: %w; write it as :9090", err)
	}
	registry := prometheus.NewRegistry()
	err := errors.Join(registry.Register(collectors.NewGoCollector()), registry.Register(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{})))

	// Routes may reach one outbox with different credentials, and it is reported once.
	outboxes := map[string][]*sourceDatabase{}
	for _, db := range databases {
		name := outboxName(db.pool, db.settings.Schema)
		outboxes[name] = append(outboxes[name], db)
	}
	for name, ways := range outboxes {
		var queues []string
		subscribers := metrics.NewSubscribers()
		for i, route := range config.Routes {
			source, ok := route.Source.(relay.QueueSource)
			if ok && slices.ContainsFunc(ways, func(db *sourceDatabase) bool { return db.broker == source.Broker }) {
				source.Subscriber = subscribers.Instrument(source.Subscriber)
				config.Routes[i].Source, queues = source, append(queues, source.Subscriber.Queue)
			}
		}
		labelled := prometheus.WrapRegistererWith(prometheus.Labels{"outbox": name}, registry)
		err = errors.Join(err, labelled.Register(subscribers), labelled.Register(metrics.NewBacklog(ways[0].broker, queues...)))
	}
	if err != nil {
		return nil, err
	}
	r, err := telemetry.NewRelay(config, registry)

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	// A restart mends no outage, so liveness depends on nothing outside the process.
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) { writeReadiness(w, r.Status()) })
	m.sites = append(m.sites, relaySite{"metrics and probes", m.address, mux})
	return r, err
}

// writeReadiness leaves the reasons out: anyone who reaches the port may ask.
func writeReadiness(w http.ResponseWriter, routes []relay.RouteStatus) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	if slices.ContainsFunc(routes, func(route relay.RouteStatus) bool { return route.State != relay.Running }) {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	for _, route := range routes {
		fmt.Fprintf(w, "%s: %s\n", visible(route.Name), route.State)
	}
}

// listen opens the ports that were asked for.
func (m *relayMonitor) listen(a *app) error {
	for _, site := range m.sites {
		url, stop, err := a.serve(site.address, site.handler)
		if err != nil {
			return fmt.Errorf("serve %s: %w", site.what, err)
		}
		m.stops = append(m.stops, stop)
		a.log.Info("serving "+site.what, "url", url)
	}
	return nil
}

func (m *relayMonitor) close() {
	for _, stop := range m.stops {
		stop()
	}
}
