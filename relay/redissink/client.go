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
)

// client holds one connection, so that WAIT follows the writes it is about.
type client struct{ redis *redis.Client }

func (client) Alive() bool { return true }
func (c client) Close()    { _ = c.redis.Close() }

func (s *Sink) open(ctx context.Context) (client, error) {
	c := client{redis.NewClient(&redis.Options{
		Addr: s.config.Address, DB: s.config.DB, TLSConfig: s.config.TLS,
		CredentialsProviderContext: func(context.Context) (string, string, error) {
			password, err := s.config.Password.Reveal()
			return s.config.User, password, err
		},
		// The route does the retrying, and knows what may have been stored.
		MaxRetries: -1, DialerRetries: 1, PoolSize: 1, Protocol: 2,
		ReadTimeout: s.config.Timeout, ContextTimeoutEnabled: true, DisableIdentity: true,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	})}
	stop := context.AfterFunc(ctx, c.Close)
	err := s.checkRights(ctx, c)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		c.Close()
		return client{}, fmt.Errorf("connect to Redis at %s: %w", s.config.Address, err)
	}
	return c, nil
}

// checkRights runs the commands that surround a write's XADDs. Redis would run
// the XADDs even if it refused these.
func (s *Sink) checkRights(ctx context.Context, c client) error {
	commands := [][]any{{"MULTI"}, {"EXEC"}}
	if s.config.Replicas > 0 {
		commands = append(commands, []any{"WAIT", 0, 1})
	}
	for _, command := range commands {
		if err := c.redis.Do(ctx, command...).Err(); err != nil {
			return s.withGrant(err)
		}
	}
	return nil
}

// withGrant adds the fix to the refusal of a command.
func (s *Sink) withGrant(err error) error {
	if !strings.Contains(err.Error(), "permissions to run") {
		return err
	}
	rights := "+xadd +multi +exec"
	if s.config.DB != 0 {
		rights += " +select"
	}
	if s.config.Replicas > 0 {
		rights += " +wait"
	}
	return fmt.Errorf("%w; the sink needs: ACL SETUSER %s %s", err, cmp.Or(s.config.User, "default"), rights)
}

func (s *Sink) checkReplicas(ctx context.Context, c client) error {
	patience := min(s.config.Timeout/2, 2*time.Second)
	return s.replicated(c.redis.Do(ctx, "WAIT", s.config.Replicas, max(1, patience.Milliseconds())))
}

// reach reports whether the server answers.
func (s *Sink) reach(ctx context.Context) error {
	return s.try(ctx, s.checkRights)
}

func (s *Sink) try(ctx context.Context, check func(context.Context, client) error) (problem error) {
	err := s.clients.Use(ctx, func(ctx context.Context, c client) bool {
		if problem = check(ctx, c); problem != nil {
			problem = fmt.Errorf("check Redis at %s: %w", s.config.Address, problem)
		}
		return problem == nil
	})
	return cmp.Or(err, problem)
}

// Check implements [relay.Sink]. The server must take writes from the user, and
// have its replicas. A stream that is not a template must be a stream, or absent.
func (s *Sink) Check(ctx context.Context) error {
	return s.try(ctx, func(ctx context.Context, c client) error {
		err := s.checkRights(ctx, c)
		if err == nil {
			err = s.checkStream(ctx, c)
		}
		if err == nil && s.config.Replicas > 0 {
			err = s.checkReplicas(ctx, c)
		}
		return err
	})
}

func (s *Sink) checkStream(ctx context.Context, c client) error {
	name, fixed := s.stream.Fixed()
	if !fixed {
		name = cmp.Or(s.config.Stream, "{subject}")
	}
	// No entry can have the id 0-0. Redis says so only after it has found that the
	// user may write, and that it is no replica and has memory.
	err := c.redis.Do(ctx, "XADD", name, "0-0", "id", "").Err()
	switch {
	case err == nil:
		return errors.New("the server took an entry with the id 0-0, as Redis does not")
	case !fixed && aboutKey(err):
		return nil
	case !strings.Contains(err.Error(), "0-0"):
		return fmt.Errorf("add to stream %.100q: %w", name, s.withGrant(err))
	case !fixed:
		return nil
	}
	// Either shows the key's type and changes nothing. The user may have neither.
	for _, command := range [][]any{{"XLEN", name}, {"XDEL", name, "0-0"}} {
		if err := c.redis.Do(ctx, command...).Err(); !redis.IsPermissionError(err) {
			if err != nil {
				return fmt.Errorf("stream %.100q: %w", name, err)
			}
			break
		}
	}
	return nil
}
