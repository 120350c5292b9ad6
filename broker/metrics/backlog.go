package metrics

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/broker/internal/fresh"
)

const (
	backlogMaxAge = 5 * time.Second
	// backlogTimeout leaves room for the other metrics in Prometheus's default of 10 s.
	backlogTimeout = 4 * time.Second
)

type backlog struct {
	status                                       *fresh.Value[broker.Status]
	always                                       []string
	up, messages, readyAge, age, failing, paused *prometheus.Desc
}

// NewBacklog returns a collector of what every queue holds. The named queues are
// reported even while they are empty.
//
// It calls [broker.Broker.Status] at most once in 5 s, however often it is scraped.
// A database that does not answer sets postern_backlog_up to 0 and fails no scrape.
func NewBacklog(b *broker.Broker, queues ...string) prometheus.Collector {
	queue := []string{"queue"}
	return &backlog{
		status:   fresh.New(backlogMaxAge, func(ctx context.Context) (broker.Status, error) { return readStatus(ctx, b) }),
		always:   slices.Compact(slices.Sorted(slices.Values(queues))),
		up:       prometheus.NewDesc("postern_backlog_up", "1 if the queues could be read.", nil, nil),
		messages: prometheus.NewDesc("postern_queue_messages", "Messages by state; an estimate in a long queue.", []string{"queue", "state"}, nil),
		age:      prometheus.NewDesc("postern_queue_oldest_age_seconds", "Age of the oldest message that is ready, leased, retrying or blocked.", queue, nil),
		failing:  prometheus.NewDesc("postern_queue_failing_seconds", "Time since the earliest failure of a message that is still undelivered.", queue, nil),
		readyAge: prometheus.NewDesc("postern_queue_oldest_ready_age_seconds", "Age of the oldest message that could be leased.", queue, nil),
		paused:   prometheus.NewDesc("postern_queue_paused", "1 while the queue is paused.", queue, nil),
	}
}

func readStatus(ctx context.Context, b *broker.Broker) (broker.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, backlogTimeout)
	defer cancel()
	return b.Status(ctx)
}

func (c *backlog) Describe(ch chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{c.up, c.messages, c.readyAge, c.age, c.failing, c.paused} {
		ch <- desc
	}
}

func (c *backlog) Collect(ch chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		// Only a queue's name can be refused, and then no such queue can exist.
		if metric, err := prometheus.NewConstMetric(desc, prometheus.GaugeValue, value, labels...); err == nil {
			ch <- metric
		}
	}
	status, err := c.status.Get(context.Background())
	gauge(c.up, oneIf(err == nil))
	if err != nil {
		return
	}
	queues := slices.Clone(status.Queues)
	for _, name := range c.always {
		at, found := slices.BinarySearchFunc(status.Queues, name, func(q broker.QueueStatus, name string) int { return strings.Compare(q.Queue, name) })
		// A queue beyond the end of a truncated status is unknown rather than empty.
		if !found && (!status.Truncated || at < len(status.Queues)) {
			queues = append(queues, broker.QueueStatus{Queue: name})
		}
	}
	for _, q := range queues {
		for state, count := range map[string]broker.Count{
			"ready": q.Ready, "leased": q.Leased, "scheduled": q.Scheduled, "retrying": q.Retrying, "blocked": q.Blocked, "dead": q.Dead,
		} {
			gauge(c.messages, float64(count.N), q.Queue, state)
		}
		gauge(c.readyAge, q.OldestReadyAge.Seconds(), q.Queue)
		gauge(c.age, q.OldestAge.Seconds(), q.Queue)
		gauge(c.failing, q.FailingFor.Seconds(), q.Queue)
		gauge(c.paused, oneIf(q.Paused), q.Queue)
	}
}
