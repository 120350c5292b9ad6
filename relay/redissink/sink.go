// Package redissink adds messages to Redis streams. A message is stored once
// XADD has answered, and is then as durable as the server's appendfsync setting.
//
// A batch is one pipeline, with a transaction for each stream. Redis thus adds
// all of a stream's entries or none, and a full server cannot refuse one message
// of a key and take the next.
package redissink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/connpool"
	"github.com/postern-outbox/postern/relay/internal/nametemplate"
	"github.com/postern-outbox/postern/relay/internal/ordered"
	"github.com/postern-outbox/postern/relay/internal/record"
)

const (
	maxStreamName = 1024
	// maxPayload is the default proto-max-bulk-len.
	maxPayload = 512 << 20
	// maxRound keeps a transaction from holding up the server's other clients.
	maxRound = 1000
)

// Sink is a [relay.Sink] for one server.
type Sink struct {
	config  Config
	stream  nametemplate.Template
	clients connpool.Pool[client]
}

// client holds one connection, so that WAIT follows the writes it is about.
type client struct{ redis *redis.Client }

func (client) Alive() bool { return true }
func (c client) Close()    { _ = c.redis.Close() }

// New checks the configuration. It does not connect.
func New(config Config) (*Sink, error) {
	stream, err := nametemplate.Parse(config.Stream)
	switch {
	case err != nil:
		return nil, fmt.Errorf("stream: %w", err)
	case len(config.Stream) > maxStreamName:
		return nil, fmt.Errorf("stream may have %d bytes", maxStreamName)
	case config.Address == "":
		return nil, errors.New("a host must be given")
	case min(config.DB, config.MaxLen, config.Replicas) < 0 || config.Timeout < 0:
		return nil, errors.New("the database's number, max_len, replicas and timeout must not be negative")
	}
	config.Timeout = cmp.Or(config.Timeout, 30*time.Second)
	s := &Sink{config: config, stream: stream}
	s.clients = connpool.New(s.open, config.Timeout)
	return s, nil
}

func (s *Sink) open(context.Context) (client, error) {
	return client{redis.NewClient(&redis.Options{
		Addr: s.config.Address, DB: s.config.DB, TLSConfig: s.config.TLS,
		CredentialsProviderContext: func(context.Context) (string, string, error) {
			password, err := s.config.Password.Reveal()
			return s.config.User, password, err
		},
		// The route does the retrying, and knows what may have been stored.
		MaxRetries: -1, DialerRetries: 1, PoolSize: 1, Protocol: 2,
		ReadTimeout: s.config.Timeout, ContextTimeoutEnabled: true, DisableIdentity: true,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	})}, nil
}

type entry struct {
	stream string
	xadd   []any
}

// Write implements [relay.Sink].
func (s *Sink) Write(ctx context.Context, batch []relay.Message) []error {
	return ordered.Writer[entry]{
		Prepare:  s.prepare,
		Together: func(previous, next entry) bool { return previous.stream == next.stream },
		Send:     s.send,
		MaxRound: maxRound,
	}.Write(ctx, batch)
}

func (s *Sink) prepare(m *relay.Message) (entry, error) {
	if err := record.Validate(m); err != nil {
		return entry{}, err
	}
	stream, err := s.stream.Render(m)
	if err != nil {
		return entry{}, relay.Reject(err)
	}
	if len(stream) > maxStreamName || len(m.Payload) > maxPayload {
		return entry{}, relay.Reject(fmt.Errorf("the stream's name has %d bytes of at most %d, and the payload %d of at most %d",
			len(stream), maxStreamName, len(m.Payload), maxPayload))
	}
	xadd := append(make([]any, 0, 20), "XADD", stream)
	if s.config.MaxLen > 0 {
		xadd = append(xadd, "MAXLEN", "~", s.config.MaxLen)
	}
	// Entries with the same fields share their names in Redis's memory.
	return entry{stream, append(xadd, "*", "id", m.ID, "origin", m.Origin, "subject", m.Subject, "key", m.Key,
		"headers", record.AppendHeaders(nil, m.Headers), "time", m.Time.UTC().Format(time.RFC3339Nano), "payload", m.Payload)}, nil
}

func (s *Sink) send(ctx context.Context, round []entry) []error {
	streams := map[string][]int{}
	for i, e := range round {
		streams[e.stream] = append(streams[e.stream], i)
	}
	outcomes := make([]error, len(round))
	err := s.clients.Use(ctx, func(ctx context.Context, c client) (reuse bool) {
		pipe := c.redis.Pipeline()
		transactions := map[string][]*redis.Cmd{}
		for stream, members := range streams {
			commands := []*redis.Cmd{pipe.Do(ctx, "MULTI")}
			for _, i := range members {
				commands = append(commands, pipe.Do(ctx, round[i].xadd...))
			}
			transactions[stream] = append(commands, pipe.Do(ctx, "EXEC"))
		}
		var wait *redis.Cmd
		if s.config.Replicas > 0 {
			wait = pipe.Do(ctx, "WAIT", s.config.Replicas, max(1, s.config.Timeout.Milliseconds()/2))
		}
		_, pipeErr := pipe.Exec(ctx)
		reuse = true
		for stream, members := range streams {
			outcome := s.judge(stream, cmp.Or(result(transactions[stream], pipeErr), s.replicated(wait)))
			reuse = reuse && !ordered.IsUnavailable(outcome)
			for _, i := range members {
				outcomes[i] = outcome
			}
		}
		return reuse
	})
	if err != nil {
		return ordered.All(len(round), relay.Unavailable(err))
	}
	return outcomes
}

// result returns nil only if EXEC answered with an entry's id for each XADD.
func result(transaction []*redis.Cmd, pipeErr error) error {
	for _, command := range transaction {
		if err := command.Err(); err != nil {
			return err
		}
	}
	answers, _ := transaction[len(transaction)-1].Val().([]any)
	if len(answers) != len(transaction)-2 {
		return cmp.Or(pipeErr, errors.New("EXEC did not answer for each XADD"))
	}
	for _, answer := range answers {
		if _, added := answer.(string); !added {
			return fmt.Errorf("%v", answer)
		}
	}
	return nil
}

func (s *Sink) replicated(wait *redis.Cmd) error {
	if wait == nil {
		return nil
	}
	n, err := wait.Int()
	if err == nil && n < s.config.Replicas {
		return fmt.Errorf("only %d of %d replicas acknowledged", n, s.config.Replicas)
	}
	return err
}

func (s *Sink) judge(stream string, err error) error {
	if err == nil {
		return nil
	}
	text := err.Error()
	err = fmt.Errorf("add to stream %.100q: %w", stream, err)
	aboutKey := strings.HasPrefix(text, "WRONGTYPE") || strings.HasPrefix(text, "NOPERM") && strings.Contains(text, " key")
	if _, fixed := s.stream.Fixed(); aboutKey && !fixed {
		return err // Other messages may have better streams.
	}
	return relay.Unavailable(err)
}

// Check implements [relay.Sink]. A stream that is not a template must be a
// stream, or absent.
func (s *Sink) Check(ctx context.Context) error {
	var problem error
	err := s.clients.Use(ctx, func(ctx context.Context, c client) bool {
		problem = c.redis.Ping(ctx).Err()
		if name, fixed := s.stream.Fixed(); fixed && problem == nil {
			problem = c.redis.XLen(ctx, name).Err()
		}
		// A user who may only write is refused these, having logged in.
		if redis.HasErrorPrefix(problem, "NOPERM") {
			problem = nil
		}
		return problem == nil
	})
	if err = cmp.Or(err, problem); err != nil {
		return fmt.Errorf("check Redis at %s: %w", s.config.Address, err)
	}
	return nil
}

// Close implements [relay.Sink].
func (s *Sink) Close() error {
	s.clients.Close()
	return nil
}
