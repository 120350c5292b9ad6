package redissink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/ordered"
)

func (s *Sink) send(ctx context.Context, round []entry) (outcomes []error) {
	err := s.clients.Use(ctx, func(ctx context.Context, c client) (reuse bool) {
		// Each try at a server without its replicas would leave another copy there.
		if s.unreplicated.Load() {
			if err := s.checkReplicas(ctx, c); err != nil {
				outcomes = ordered.All(len(round), relay.Unavailable(err))
				return false
			}
		}
		outcomes, reuse = s.add(ctx, c, round)
		for i, err := range outcomes {
			if err != nil {
				outcomes[i] = s.judge(ctx, round[i].stream, len(round), err)
			}
		}
		return reuse
	})
	if err == nil && slices.ContainsFunc(outcomes, func(err error) bool { return errors.Is(err, errBroken) }) {
		// Redis hangs up on a command that is larger than it allows. If it still
		// answers, one of these entries may be the cause.
		if err = s.reach(ctx); err == nil {
			for i, err := range outcomes {
				if errors.Is(err, errBroken) {
					outcomes[i] = ordered.Bisect(err)
				}
			}
		}
	}
	if err != nil {
		return ordered.All(len(round), relay.Unavailable(err))
	}
	return outcomes
}

// add returns each entry's error. WAIT counts the replicas that have all of its
// own connection's writes, so it goes in the same pipeline.
func (s *Sink) add(ctx context.Context, c client, round []entry) (errs []error, reuse bool) {
	streams := map[string]*transaction{}
	for i, e := range round {
		if streams[e.stream] == nil {
			streams[e.stream] = &transaction{}
		}
		streams[e.stream].members = append(streams[e.stream].members, i)
	}
	pipe := c.redis.Pipeline()
	for _, tx := range streams {
		tx.multi = pipe.Do(ctx, "MULTI")
		for _, i := range tx.members {
			tx.adds = append(tx.adds, pipe.Do(ctx, round[i].xadd...))
		}
		tx.exec = pipe.Do(ctx, "EXEC")
	}
	var wait *redis.Cmd
	if s.config.Replicas > 0 {
		wait = pipe.Do(ctx, "WAIT", s.config.Replicas, max(1, s.config.Timeout.Milliseconds()/2))
	}
	_, pipeErr := pipe.Exec(ctx)
	unreplicated := s.replicated(wait)
	errs, reuse = make([]error, len(round)), unreplicated == nil
	for _, tx := range streams {
		reuse = reuse && tx.multi.Err() == nil
		for n, err := range tx.results(pipeErr) {
			errs[tx.members[n]] = cmp.Or(err, unreplicated)
			reuse = reuse && (err == nil || aboutKey(err))
		}
	}
	return errs, reuse
}

// transaction adds the entries of one stream.
type transaction struct {
	members     []int
	multi, exec *redis.Cmd
	adds        []*redis.Cmd
}

// results returns an error for each XADD that Redis did not answer with an entry's id.
func (tx *transaction) results(pipeErr error) []error {
	errs := make([]error, len(tx.adds))
	if redis.IsPermissionError(tx.multi.Err()) {
		// The user lost the right after connecting, and each XADD ran by itself.
		for n, add := range tx.adds {
			errs[n] = add.Err()
		}
		return errs
	}
	for _, command := range slices.Concat([]*redis.Cmd{tx.multi}, tx.adds, []*redis.Cmd{tx.exec}) {
		if err := command.Err(); err != nil {
			return ordered.All(len(errs), err)
		}
	}
	answers, _ := tx.exec.Val().([]any)
	if len(answers) != len(errs) {
		return ordered.All(len(errs), cmp.Or(pipeErr, errors.New("EXEC did not answer for each XADD")))
	}
	for n, answer := range answers {
		if _, added := answer.(string); !added {
			refusal, _ := answer.(error)
			errs[n] = cmp.Or(refusal, fmt.Errorf("XADD answered %v", answer))
		}
	}
	return errs
}

var errTooFewReplicas = errors.New("replicas acknowledged")

func (s *Sink) replicated(wait *redis.Cmd) error {
	if wait == nil {
		return nil
	}
	n, err := wait.Int()
	if err != nil {
		return err
	}
	if s.unreplicated.Store(n < s.config.Replicas); n < s.config.Replicas {
		return fmt.Errorf("only %d of %d %w", n, s.config.Replicas, errTooFewReplicas)
	}
	return nil
}

// aboutKey reports whether Redis refused a command for its key alone.
func aboutKey(err error) bool {
	text := err.Error()
	return strings.HasPrefix(text, "WRONGTYPE") || strings.Contains(text, "last possible ID") ||
		strings.HasPrefix(text, "NOPERM") && !strings.Contains(text, "to run the")
}

var errBroken = errors.New("the connection broke (is the entry larger than Redis's proto-max-bulk-len?)")

// judge turns the error of an entry in a round of n into its outcome.
func (s *Sink) judge(ctx context.Context, stream string, n int, cause error) error {
	_, answered := errors.AsType[redis.Error](cause)
	answered = answered && !strings.Contains(cause.Error(), "Protocol error") || errors.Is(cause, errTooFewReplicas)
	if !answered {
		cause = cmp.Or(ctx.Err(), cause)
	}
	err := fmt.Errorf("add to stream %.100q: %w", stream, cause)
	switch _, fixed := s.stream.Fixed(); {
	case answered && aboutKey(cause) && !fixed:
		return err // Other messages may have better streams.
	case answered, errors.Is(cause, context.Canceled):
		return relay.Unavailable(err)
	case errors.Is(cause, context.DeadlineExceeded), errors.Is(cause, os.ErrDeadlineExceeded):
		return ordered.TimedOut(n, err)
	}
	return fmt.Errorf("%w: %w", errBroken, err)
}
