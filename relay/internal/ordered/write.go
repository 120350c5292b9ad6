// Package ordered keeps the promise that every sink makes: a message is never
// stored ahead of an earlier one of its key, and one bad message fails alone.
//
// A batch is sent in rounds. A round holds a second message of a key only if
// the destination cannot store it without the first.
package ordered

import (
	"context"
	"errors"

	"github.com/postern-outbox/postern/relay"
)

// Writer describes a destination, whose form of a message is T.
type Writer[T any] struct {
	// Prepare converts a message. An error is that message's outcome.
	Prepare func(*relay.Message) (T, error)
	// Together reports whether next may share a round with the previous message
	// of its key. Nil means never.
	Together func(previous, next T) bool
	// Send stores a round, and returns an outcome for each item.
	Send func(ctx context.Context, round []T) []error
	// MaxRound bounds a round. Zero means no bound.
	MaxRound int
	// Sampler, if set, bounds the halving when nothing at all is stored.
	Sampler *Sampler
}

// Always is the Together of a destination that stores all of a round or none.
func Always[T any](_, _ T) bool { return true }

// All returns the same outcome n times.
func All(n int, err error) []error {
	outcomes := make([]error, n)
	for i := range outcomes {
		outcomes[i] = err
	}
	return outcomes
}

type bisectError struct{ error }

// Bisect marks the outcome of an item that may only have failed because of
// another in its round. Such items are sent again in halves, and an item that
// fails in a round of its own gets err.
func Bisect(err error) error { return bisectError{err} }

type partialError struct{ error }

func (e partialError) Unwrap() error { return e.error }

// Partial is [relay.Unavailable] for a part of the destination, such as one
// queue. The rest of the batch is still sent.
func Partial(err error) error { return partialError{relay.Unavailable(err)} }

// IsUnavailable reports whether an outcome is about the destination as a whole.
func IsUnavailable(err error) bool {
	var unavailable *relay.UnavailableError
	return errors.As(err, &unavailable)
}

// Write implements [relay.Sink.Write]. It stops after a round in which the
// destination is unavailable.
func (w Writer[T]) Write(ctx context.Context, batch []relay.Message) []error {
	if err := ctx.Err(); err != nil {
		return All(len(batch), relay.Unavailable(err))
	}
	p := progress[T]{
		Writer: w, batch: batch,
		items: make([]T, len(batch)), outcomes: make([]error, len(batch)), firstFailure: map[string]int{},
	}
	pending := make([]int, 0, len(batch))
	for i := range batch {
		var err error
		if p.items[i], err = w.Prepare(&batch[i]); err != nil {
			p.fail(i, err)
		} else {
			pending = append(pending, i)
		}
	}
	p.send(ctx, pending)
	for i, err := range p.outcomes {
		if p.blocked(i) && !IsUnavailable(err) {
			p.outcomes[i] = relay.ErrSkipped
		}
	}
	return p.outcomes
}

type progress[T any] struct {
	Writer[T]
	batch        []relay.Message
	items        []T
	outcomes     []error
	firstFailure map[string]int
	down         error
	sampled      bool
}

func (p *progress[T]) fail(i int, err error) {
	p.outcomes[i] = err
	if key := p.batch[i].Key; key != "" && !p.blocked(i) {
		p.firstFailure[key] = i
	}
	if _, partial := errors.AsType[partialError](err); p.down == nil && IsUnavailable(err) && !partial {
		p.down = err
	}
}

func (p *progress[T]) blocked(i int) bool {
	first, failed := p.firstFailure[p.batch[i].Key]
	return failed && first < i
}

func (p *progress[T]) send(ctx context.Context, pending []int) {
	for len(pending) > 0 {
		if p.down != nil {
			for _, i := range pending {
				p.outcomes[i] = p.down
			}
			return
		}
		var round, again []int
		if round, pending = p.nextRound(pending); len(round) == 0 {
			continue
		}
		items := make([]T, len(round))
		for n, i := range round {
			items[n] = p.items[i]
		}
		for n, err := range p.Send(ctx, items) {
			if err == nil {
				p.Sampler.stored()
				continue
			}
			if shared, ok := errors.AsType[bisectError](err); !ok {
				p.fail(round[n], err)
			} else if len(round) == 1 {
				p.fail(round[n], shared.error)
			} else {
				again = append(again, round[n])
			}
		}
		again = p.sample(ctx, again)
		p.send(ctx, again[:len(again)/2])
		p.send(ctx, again[len(again)/2:])
	}
}

// nextRound splits pending into what may be sent now and what must wait, and
// drops what lies behind a failure.
func (p *progress[T]) nextRound(pending []int) (round, later []int) {
	const waiting = -1
	previous := map[string]int{}
	round = make([]int, 0, len(pending))
	for n, i := range pending {
		if p.MaxRound > 0 && len(round) == p.MaxRound {
			return round, append(later, pending[n:]...)
		}
		if key := p.batch[i].Key; key != "" {
			if p.blocked(i) {
				continue
			}
			if j, seen := previous[key]; seen && (j == waiting || p.Together == nil || !p.Together(p.items[j], p.items[i])) {
				previous[key], later = waiting, append(later, i)
				continue
			}
			previous[key] = i
		}
		round = append(round, i)
	}
	return round, later
}
