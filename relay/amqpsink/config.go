package amqpsink

import (
	"crypto/tls"
	"strings"
	"time"

	"github.com/postern-outbox/postern/internal/sinkurl"
	"github.com/postern-outbox/postern/relay"
)

// Config describes a RabbitMQ exchange.
type Config struct {
	// Addresses holds each node's host:port. They are tried in order.
	Addresses []string
	// User and Password are guest and guest if neither is given.
	User     string
	Password relay.Secret
	// TLS turns TLS on.
	TLS *tls.Config
	// VHost is "/" by default.
	VHost string
	// Exchange must exist. The default exchange routes to the queue that the
	// routing key names.
	Exchange string
	// RoutingKey is a template that may use {subject}, {origin}, {key}, {id} and
	// {header.NAME}. The default is "{subject}".
	RoutingKey string
	// Timeout bounds the wait for confirmations. The default is 30 s.
	Timeout time.Duration
}

// ParseURL reads a URL such as amqp://user:password@host/vhost?exchange=events.
func ParseURL(raw string) (Config, error) {
	u, err := sinkurl.Parse(raw, "amqp", "amqps")
	if err != nil {
		return Config{}, err
	}
	config := Config{
		User:       u.Login(),
		Password:   relay.NewSecret(u.Password()),
		TLS:        u.TLS(u.Scheme == "amqps"),
		VHost:      strings.TrimPrefix(u.Path, "/"),
		Exchange:   u.String("exchange"),
		RoutingKey: u.String("routing_key"),
		Timeout:    u.Duration("timeout"),
	}
	port := 5672
	if config.TLS != nil {
		port = 5671
	}
	config.Addresses = u.Addresses(port)
	return config, u.Err()
}
