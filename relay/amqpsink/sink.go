// Package amqpsink publishes persistent messages to a RabbitMQ exchange. A
// message is stored once RabbitMQ has routed it to a queue and confirmed it.
//
// A queue can refuse one message and take the next, so a key has one unconfirmed
// message at a time.
package amqpsink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/connpool"
	"github.com/postern-outbox/postern/relay/internal/nametemplate"
	"github.com/postern-outbox/postern/relay/internal/ordered"
)

// Sink is a [relay.Sink] for one exchange.
type Sink struct {
	config      Config
	routingKey  nametemplate.Template
	connections connpool.Pool[*connection]
}

// New checks the configuration. It does not connect.
func New(config Config) (*Sink, error) {
	routingKey, err := nametemplate.Parse(config.RoutingKey)
	switch {
	case err != nil:
		return nil, fmt.Errorf("routing_key: %w", err)
	case len(config.Addresses) == 0:
		return nil, errors.New("a host must be given")
	case max(len(config.Exchange), len(config.RoutingKey), len(config.VHost)) > maxShort:
		return nil, fmt.Errorf("exchange, routing_key and the virtual host may have %d bytes each", maxShort)
	case config.Timeout < 0:
		return nil, errors.New("timeout must not be negative")
	}
	if config.User == "" && config.Password.IsZero() {
		config.User, config.Password = "guest", relay.NewSecret("guest", "")
	}
	config.VHost, config.Timeout = cmp.Or(config.VHost, "/"), cmp.Or(config.Timeout, 30*time.Second)
	open := func(ctx context.Context) (*connection, error) { return connect(ctx, &config) }
	return &Sink{config: config, routingKey: routingKey, connections: connpool.New(open, config.Timeout)}, nil
}

// Write implements [relay.Sink].
func (s *Sink) Write(ctx context.Context, batch []relay.Message) []error {
	return ordered.Writer[*publishing]{Prepare: s.prepare, Send: s.send, MaxRound: maxRound}.Write(ctx, batch)
}

func (s *Sink) send(ctx context.Context, round []*publishing) []error {
	outcomes := make([]error, len(round))
	err := s.connections.Use(ctx, func(ctx context.Context, c *connection) bool {
		return s.publish(ctx, c, round, outcomes)
	})
	if err != nil {
		return ordered.All(len(round), relay.Unavailable(err))
	}
	return outcomes
}

// publish fills in the outcomes, and reports whether the connection is still good.
func (s *Sink) publish(ctx context.Context, c *connection, round []*publishing, outcomes []error) bool {
	confirmations := make([]*amqp.DeferredConfirmation, len(round))
	var failure error
	for i, p := range round {
		if limit := c.conn.Config.FrameSize; limit > 0 && p.frameBytes > limit {
			outcomes[i] = relay.Reject(fmt.Errorf("the headers do not fit in a frame of %d bytes", limit))
		} else if failure == nil {
			const mandatory, immediate = true, false
			confirmations[i], failure = c.channel.PublishWithDeferredConfirm(s.config.Exchange, p.routingKey, mandatory, immediate, p.Publishing)
		}
	}
	var unconfirmed []int
	for i, confirmation := range confirmations {
		if outcomes[i] != nil {
			continue
		}
		if confirmation == nil {
			unconfirmed = append(unconfirmed, i)
		} else if acked, _ := confirmation.WaitContext(ctx); !acked {
			unconfirmed = append(unconfirmed, i)
		}
	}
	s.noteReturns(c, round, outcomes)

	// A closing channel refuses whatever is pending, just as a full queue does.
	good := failure == nil && c.Alive() && ctx.Err() == nil
	outcome := relay.Unavailable(errors.New("RabbitMQ refused the message: a queue is full or failing"))
	if !good {
		outcome = s.judge(c.closeReason(ctx))
	}
	for _, i := range unconfirmed {
		outcomes[i] = outcome
	}
	return good
}

// noteReturns fails the messages that reached no queue. RabbitMQ confirms those
// too, after it has returned them.
func (s *Sink) noteReturns(c *connection, round []*publishing, outcomes []error) {
	returned := map[[2]string]bool{}
	for len(c.returns) > 0 {
		r := <-c.returns
		returned[[2]string{r.MessageId, r.RoutingKey}] = true
	}
	for i, p := range round {
		if returned[[2]string{p.MessageId, p.routingKey}] {
			outcomes[i] = fmt.Errorf("no queue is bound to exchange %q for the routing key %q", s.config.Exchange, p.routingKey)
		}
	}
}

func (s *Sink) judge(reason error) error {
	err := fmt.Errorf("publish to exchange %q: %w", s.config.Exchange, reason)
	closed, ok := errors.AsType[*amqp.Error](reason)
	_, fixed := s.routingKey.Fixed()
	switch {
	case ok && closed.Code == amqp.PreconditionFailed:
		return ordered.Bisect(relay.Reject(err)) // Larger than max_message_size.
	case ok && closed.Code == amqp.AccessRefused && strings.Contains(closed.Reason, "access to topic") && !fixed:
		return ordered.Bisect(err) // Other messages may have better routing keys.
	}
	return relay.Unavailable(err)
}

// Check implements [relay.Sink]. The exchange must exist; AMQP has no way to ask
// for its bindings.
func (s *Sink) Check(ctx context.Context) error {
	var problem error
	err := s.connections.Use(ctx, func(_ context.Context, c *connection) bool {
		// The default exchange cannot be asked for, but every virtual host has amq.direct.
		exchange := cmp.Or(s.config.Exchange, "amq.direct")
		problem = c.channel.ExchangeDeclarePassive(exchange, amqp.ExchangeDirect, true, false, false, false, nil)
		if refusal, ok := errors.AsType[*amqp.Error](problem); ok && refusal.Code == amqp.AccessRefused && s.config.Exchange == "" {
			problem = nil
		} else if problem != nil {
			problem = fmt.Errorf("exchange %q: %w", s.config.Exchange, problem)
		}
		return c.Alive()
	})
	return cmp.Or(err, problem)
}

// Close implements [relay.Sink].
func (s *Sink) Close() error {
	s.connections.Close()
	return nil
}
