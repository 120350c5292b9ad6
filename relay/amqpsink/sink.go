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
	sampler     ordered.Sampler
	nacks       nacks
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
	return ordered.Writer[*publishing]{Prepare: s.prepare, Send: s.send, MaxRound: maxRound, Sampler: &s.sampler}.Write(ctx, batch)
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
	if failure != nil || !c.Alive() || ctx.Err() != nil {
		outcome := s.judge(len(round), c.closeReason(ctx))
		for _, i := range unconfirmed {
			outcomes[i] = outcome
		}
		return false
	}
	for _, i := range unconfirmed {
		s.nacks.note(round[i])
	}
	for _, i := range unconfirmed {
		outcomes[i] = s.nacks.judge(round[i])
	}
	return true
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

// judge turns the end of a channel into the outcome of a round of n.
func (s *Sink) judge(n int, reason error) error {
	err := fmt.Errorf("publish to exchange %q: %w", s.config.Exchange, reason)
	closed, ok := errors.AsType[*amqp.Error](reason)
	switch {
	case errors.Is(reason, context.DeadlineExceeded):
		return ordered.TimedOut(n, err)
	case ok && closed.Code == amqp.PreconditionFailed:
		return ordered.Bisect(relay.Reject(err)) // Larger than max_message_size.
	case s.aboutRoutingKey(reason):
		return ordered.Bisect(err) // Other messages may have better routing keys.
	}
	return relay.Unavailable(err)
}

// aboutRoutingKey reports whether RabbitMQ forbade a routing key that came from
// the template.
func (s *Sink) aboutRoutingKey(err error) bool {
	refusal, ok := errors.AsType[*amqp.Error](err)
	_, fixed := s.routingKey.Fixed()
	return ok && refusal.Code == amqp.AccessRefused && strings.Contains(refusal.Reason, "access to topic") && !fixed
}

// Check implements [relay.Sink]. The exchange must exist, and the user must be
// allowed to publish to it. AMQP has no way to ask for its bindings.
func (s *Sink) Check(ctx context.Context) error {
	var problem error
	err := s.connections.Use(ctx, func(ctx context.Context, c *connection) bool {
		if problem = s.check(c.conn); problem != nil {
			problem = fmt.Errorf("exchange %q: %w", s.config.Exchange, cmp.Or(ctx.Err(), problem))
		}
		return c.Alive()
	})
	return cmp.Or(err, problem)
}

// check publishes in a transaction that it rolls back. RabbitMQ judges a publish
// when it arrives, and delivers it at the commit.
func (s *Sink) check(conn *amqp.Connection) error {
	channel, err := conn.Channel()
	if err != nil {
		return err
	}
	defer func() { _ = channel.Close() }()
	closed := channel.NotifyClose(make(chan *amqp.Error, 1))
	routingKey, fixed := s.routingKey.Fixed()
	if err = channel.Tx(); err != nil {
		return err
	}
	if err = channel.Publish(s.config.Exchange, routingKey, false, false, amqp.Publishing{}); err == nil {
		err = channel.TxRollback()
	}
	if err != nil && channel.IsClosed() {
		if reason := <-closed; reason != nil {
			err = reason
		}
	}
	if err == nil && fixed && s.config.Exchange == "" {
		// Here the routing key names a queue. The user need not be allowed to ask for it.
		_, err := channel.QueueDeclarePassive(routingKey, true, false, false, false, nil)
		if refusal, ok := errors.AsType[*amqp.Error](err); ok && refusal.Code == amqp.NotFound {
			return err
		}
	}
	if s.aboutRoutingKey(err) {
		return nil
	}
	return err
}

// Close implements [relay.Sink].
func (s *Sink) Close() error {
	s.connections.Close()
	return nil
}
