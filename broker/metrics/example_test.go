package metrics_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/broker/metrics"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

func Example() {
	ctx := context.Background()
	pool, cleanup := testenv.ExamplePool()
	defer cleanup()
	b, err := broker.New(pool, broker.Config{})
	if err != nil {
		log.Panic(err)
	}
	if _, err := pool.Exec(ctx, `SELECT postern.publish('orders', '{}')`); err != nil {
		log.Panic(err)
	}

	registry, subscribers := prometheus.NewRegistry(), metrics.NewSubscribers()
	registry.MustRegister(subscribers, metrics.NewBacklog(b, "orders"))
	err = b.Subscribe(ctx, subscribers.Instrument(subscriber.Config{
		Queue: "orders", Drain: true, Handler: func(context.Context, *subscriber.Message) error { return nil },
	}))
	if err != nil {
		log.Panic(err)
	}

	page := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for line := range strings.Lines(page.Body.String()) {
		if strings.Contains(line, `"succeeded"`) || strings.Contains(line, `"ready"`) {
			fmt.Print(line)
		}
	}
	// Output:
	// postern_deliveries_total{outcome="succeeded",queue="orders"} 1
	// postern_queue_messages{queue="orders",state="ready"} 0
}
