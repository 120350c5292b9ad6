package amqpsink

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// maxRound is also the room for returns, which the client drops when it is full.
const maxRound = 1024

// connection is a connection with its one channel, in confirm mode.
type connection struct {
	conn    *amqp.Connection
	socket  net.Conn
	channel *amqp.Channel
	returns chan amqp.Return
	closed  chan *amqp.Error
}

func connect(ctx context.Context, config *Config) (*connection, error) {
	password, err := config.Password.Reveal()
	if err != nil {
		return nil, err
	}
	var failures error
	for _, address := range config.Addresses {
		// A silent node must leave time for the others.
		ctx, cancel := context.WithTimeout(ctx, config.Timeout/time.Duration(len(config.Addresses)))
		c, err := connectTo(ctx, config, address, password)
		cancel()
		if err == nil {
			return c, nil
		}
		failures = errors.Join(failures, fmt.Errorf("connect to RabbitMQ at %s: %w", address, err))
	}
	return nil, failures
}

func connectTo(ctx context.Context, config *Config, address, password string) (*connection, error) {
	dial := new(net.Dialer).DialContext
	if config.TLS != nil {
		dial = (&tls.Dialer{Config: config.TLS}).DialContext
	}
	socket, err := dial(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	c := &connection{socket: socket}
	c.conn, err = amqp.Open(socket, amqp.Config{
		SASL:  []amqp.Authentication{&amqp.PlainAuth{Username: config.User, Password: password}},
		Vhost: config.VHost, Heartbeat: 10 * time.Second, Locale: "en_US",
		Properties: amqp.Table{"product": "postern", "connection_name": "postern"},
	})
	if err == nil {
		c.channel, err = c.conn.Channel()
	}
	if err == nil {
		c.returns = c.channel.NotifyReturn(make(chan amqp.Return, maxRound))
		c.closed = c.channel.NotifyClose(make(chan *amqp.Error, 1))
		err = c.channel.Confirm(false)
	}
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	return c, nil
}

func (c *connection) Alive() bool { return !c.channel.IsClosed() }

// Close says goodbye, but not for long: a server with an alarm does not read.
func (c *connection) Close() {
	cut := time.AfterFunc(time.Second, func() { _ = c.socket.Close() })
	defer cut.Stop()
	_ = c.conn.Close()
	_ = c.socket.Close()
}

// closeReason waits for the reason why the channel has closed.
func (c *connection) closeReason(ctx context.Context) error {
	select {
	case reason := <-c.closed:
		if reason != nil && ctx.Err() == nil {
			return reason
		}
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		return fmt.Errorf("no confirmation (has RabbitMQ a memory or disk alarm?): %w", ctx.Err())
	}
	return amqp.ErrClosed
}
