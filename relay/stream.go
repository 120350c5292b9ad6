package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/postern-outbox/postern/internal/natsconn"
	"github.com/postern-outbox/postern/subscriber"
)

// StreamSource reads a JetStream stream through a durable pull consumer, and
// acknowledges a message once the sink has stored it. Zero means the default.
//
// One relay writes the messages of a key (the header Postern-Key) in the
// stream's order, through retries and sink outages. The order does not hold
// between relays that share the consumer, nor for the messages that were
// unacknowledged when a relay was killed or lost its connection: those return
// after AckWait, behind later ones. MaxAckPending 1 closes both gaps.
type StreamSource struct {
	NATS

	// Stream may be left out if Subject is given.
	Stream string
	// Subject limits a created consumer to some of the stream's subjects.
	Subject string
	// Consumer is created if it is missing. The relay keeps AckWait and
	// MaxAckPending up to date on a consumer that it created, and takes any
	// other as it is.
	Consumer string

	// BatchSize is the most messages in one fetch or write. The default is 500.
	BatchSize int
	// Concurrency is the most writes in flight. The default is 4.
	Concurrency int
	// MaxBytes bounds the payloads in memory. The default is 16 MiB.
	MaxBytes int64
	// FetchTimeout is the longest that one fetch lasts. A partial batch does not
	// wait for it. The default is 2 s.
	FetchTimeout time.Duration
	// AckWait is how soon the messages of a dead relay return. The default is 15 s.
	AckWait time.Duration
	// MaxAckPending bounds the unacknowledged messages of all the relays that
	// share the consumer. The default is 4 × BatchSize × Concurrency.
	MaxAckPending int

	// MaxAttempts is how many failures make a dead letter. The default is 10.
	// The count starts again when the relay does.
	MaxAttempts int
	// Retry gives the wait after a failure. The default is that of a subscriber.
	Retry subscriber.RetryPolicy
	// DeadLetterSubject is where messages that cannot be written are stored
	// before they are acknowledged. The default is postern.dead.STREAM.CONSUMER.
	// If no stream takes it, one is created when it is first needed.
	DeadLetterSubject string
	// Replay makes the route write the consumer's dead letters instead of its
	// stream, remove those that were stored, and end.
	Replay bool
}

const (
	maxStreamBatch = 100_000
	maxConcurrency = 1000
)

func (s StreamSource) defaultName() string {
	if s.Stream == "" {
		return s.Consumer
	}
	return s.Stream + "/" + s.Consumer
}

// Validate reports what is wrong with the settings. [New] checks the same.
func (s StreamSource) Validate() error {
	if err := natsconn.Config[Secret](s.NATS).Validate(); err != nil {
		return err
	}
	if err := natsconn.CheckName(s.Stream); err != nil {
		return fmt.Errorf("the stream's name %w; a subject goes in the subject parameter", err)
	}
	if err := natsconn.CheckName(s.Consumer); err != nil {
		return fmt.Errorf("the consumer's name %w", err)
	}
	if err := natsconn.CheckSubject(cmp.Or(s.DeadLetterSubject, "default")); err != nil {
		return fmt.Errorf("dead letters: %w", err)
	}
	switch {
	case s.Stream == "" && s.Subject == "":
		return errors.New("name a stream or a subject, as in nats://host/ORDERS?consumer=billing")
	case s.Consumer == "":
		return errors.New("name the durable consumer, as in nats://host/ORDERS?consumer=billing")
	case s.BatchSize < 0 || s.BatchSize > maxStreamBatch:
		return fmt.Errorf("the batch size must be between 1 and %d", maxStreamBatch)
	case s.Concurrency < 0 || s.Concurrency > maxConcurrency:
		return fmt.Errorf("the concurrency must be between 1 and %d", maxConcurrency)
	case s.AckWait != 0 && s.AckWait < 100*time.Millisecond:
		return errors.New("the acknowledgement wait must be at least 100ms")
	case s.MaxBytes < 0 || s.FetchTimeout < 0 || s.MaxAckPending < 0 || s.MaxAttempts < 0:
		return errors.New("a limit or timeout is negative")
	}
	return nil
}

func (s StreamSource) withDefaults() StreamSource {
	s.BatchSize = cmp.Or(s.BatchSize, defaultBatchSize)
	s.Concurrency = cmp.Or(s.Concurrency, defaultConcurrency)
	s.MaxBytes = cmp.Or(s.MaxBytes, defaultMaxBytes)
	s.FetchTimeout = cmp.Or(s.FetchTimeout, 2*time.Second)
	s.AckWait = cmp.Or(s.AckWait, 15*time.Second)
	// One relay holds little more than a batch per write. The rest is room for
	// replicas, for what a killed relay leaves behind, and for [window.stretch].
	s.MaxAckPending = cmp.Or(s.MaxAckPending, 4*s.BatchSize*s.Concurrency)
	s.MaxAttempts = cmp.Or(s.MaxAttempts, 10)
	if s.Retry == nil {
		s.Retry = subscriber.Exponential(time.Second, 5*time.Minute)
	}
	return s
}

func (s StreamSource) open(r *route) (func(context.Context) error, error) {
	if err := s.Validate(); err != nil {
		return nil, err
	}
	s = s.withDefaults()
	return func(ctx context.Context) error {
		link := natsconn.NewLink(natsconn.Config[Secret](s.NATS), s.FetchTimeout)
		defer link.Close()
		if s.Replay {
			return s.replay(ctx, r, link)
		}
		newStreamReader(s, r, link).run(ctx)
		return nil
	}, nil
}

// Check reports whether the stream can be read. It takes no message and creates
// nothing: a missing consumer is no fault.
func (s StreamSource) Check(ctx context.Context) error {
	if err := s.Validate(); err != nil {
		return err
	}
	link := natsconn.NewLink(natsconn.Config[Secret](s.NATS), s.FetchTimeout)
	defer link.Close()
	conn, err := link.Conn(ctx)
	if err != nil {
		return err
	}
	_, _, err = s.lookUp(ctx, conn)
	return err
}

func (s StreamSource) findStream(ctx context.Context, conn *natsconn.Conn) (string, error) {
	if s.Stream != "" {
		return s.Stream, nil
	}
	stream, err := conn.JetStream.StreamNameBySubject(ctx, s.Subject)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return "", fmt.Errorf("no stream takes subject %q", s.Subject)
	} else if err != nil {
		return "", fmt.Errorf("find the stream of subject %q: %w", s.Subject, conn.Explain(err))
	}
	return stream, nil
}

// lookUp returns the stream's name, and the consumer if it exists.
func (s StreamSource) lookUp(ctx context.Context, conn *natsconn.Conn) (string, *jetstream.ConsumerInfo, error) {
	stream, err := s.findStream(ctx, conn)
	if err != nil {
		return "", nil, err
	}
	consumer, err := conn.JetStream.Consumer(ctx, stream, s.Consumer)
	switch {
	case errors.Is(err, jetstream.ErrConsumerNotFound):
		return stream, nil, nil
	case errors.Is(err, jetstream.ErrStreamNotFound):
		return "", nil, fmt.Errorf("stream %s does not exist", stream)
	case err == nil:
		err = s.unfit(consumer.CachedInfo().Config)
	}
	if err != nil {
		return "", nil, fmt.Errorf("consumer %s of stream %s: %w", s.Consumer, stream, conn.Explain(err))
	}
	return stream, consumer.CachedInfo(), nil
}

// unfit says why an existing consumer would lose messages, or read the wrong ones.
func (s StreamSource) unfit(c jetstream.ConsumerConfig) error {
	switch {
	case c.AckPolicy != jetstream.AckExplicitPolicy:
		return errors.New("its ack policy must be explicit: name a new consumer")
	case c.MaxDeliver > 0:
		return fmt.Errorf("it would drop a message after %d deliveries: set its max_deliver to -1", c.MaxDeliver)
	case c.HeadersOnly:
		return errors.New("it delivers no payloads: name a new consumer")
	case s.Subject != "" && c.FilterSubject != s.Subject:
		return fmt.Errorf("its subject filter is not %q: name a new consumer, or leave the subject out", s.Subject)
	}
	return nil
}

// ownerKey marks, in its metadata, a consumer that a relay created.
const ownerKey = "postern.relay"

// bind returns the consumer, created or brought up to date.
func (s StreamSource) bind(ctx context.Context, conn *natsconn.Conn) (*jetstream.ConsumerInfo, error) {
	stream, info, err := s.lookUp(ctx, conn)
	if err != nil {
		return nil, err
	}
	config := jetstream.ConsumerConfig{Durable: s.Consumer, FilterSubject: s.Subject, Metadata: map[string]string{ownerKey: "true"}}
	if info != nil {
		config = info.Config
		if config.Metadata[ownerKey] == "" || config.AckWait == s.AckWait && config.MaxAckPending == s.MaxAckPending {
			return info, nil
		}
	}
	config.AckWait, config.MaxAckPending = s.AckWait, s.MaxAckPending
	consumer, err := conn.JetStream.CreateOrUpdateConsumer(ctx, stream, config)
	if err != nil {
		return nil, fmt.Errorf("create consumer %s of stream %s: %w", s.Consumer, stream, conn.Explain(err))
	}
	return consumer.CachedInfo(), nil
}
