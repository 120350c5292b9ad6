package streamsource

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/postern-outbox/postern/internal/natsconn"
)

// Check reports whether the stream can be read, and creates nothing.
func Check(ctx context.Context, config Config, link *natsconn.Link) error {
	conn, err := link.Conn(ctx)
	if err != nil {
		return err
	}
	_, _, err = config.lookUp(ctx, conn)
	return err
}

func (s Config) findStream(ctx context.Context, conn *natsconn.Conn) (string, error) {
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
func (s Config) lookUp(ctx context.Context, conn *natsconn.Conn) (string, *jetstream.ConsumerInfo, error) {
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
func (s Config) unfit(c jetstream.ConsumerConfig) error {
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
func (s Config) bind(ctx context.Context, conn *natsconn.Conn) (*jetstream.ConsumerInfo, error) {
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
