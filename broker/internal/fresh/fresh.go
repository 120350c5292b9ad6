// Package fresh shares the result of a costly read, so that the database's load
// does not depend on how many ask.
package fresh

import (
	"context"
	"sync/atomic"
	"time"
)

// Value is the result of the latest read, error included.
type Value[T any] struct {
	maxAge time.Duration
	read   func(context.Context) (T, error)
	stale  atomic.Bool

	// lock guards the rest, and is held during a read.
	lock  chan struct{}
	at    time.Time
	value T
	err   error
}

// New returns a value that is read again once it is older than maxAge.
func New[T any](maxAge time.Duration, read func(context.Context) (T, error)) *Value[T] {
	return &Value[T]{maxAge: maxAge, read: read, lock: make(chan struct{}, 1)}
}

// Get returns the result, after reading it or waiting for a read under way if need be.
func (v *Value[T]) Get(ctx context.Context) (value T, err error) {
	select {
	case v.lock <- struct{}{}:
		defer func() { <-v.lock }()
	case <-ctx.Done():
		return value, ctx.Err()
	}
	if v.stale.Swap(false) || time.Since(v.at) >= v.maxAge {
		v.value, v.err = v.read(ctx)
		v.at = time.Now()
		if ctx.Err() != nil { // one caller's leaving says nothing to the next
			v.Expire()
		}
	}
	return v.value, v.err
}

// Expire makes the next Get read again.
func (v *Value[T]) Expire() { v.stale.Store(true) }
