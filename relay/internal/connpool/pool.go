// Package connpool lends each write a connection of its own from a puddle pool,
// and closes it when the write's context ends. That stops client libraries which
// ignore contexts, and leaves nothing in their buffers to be sent late and out
// of order.
package connpool

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/jackc/puddle/v2"
)

// Conn is a connection. Close interrupts whatever is waiting on it.
type Conn interface {
	Alive() bool
	Close()
}

// Pool holds as many connections as were ever in use at once.
type Pool[C Conn] struct {
	pool    *puddle.Pool[C]
	timeout time.Duration
}

// New returns an empty pool. The timeout bounds each connect and each use.
func New[C Conn](open func(context.Context) (C, error), timeout time.Duration) Pool[C] {
	pool, _ := puddle.NewPool(&puddle.Config[C]{ // Fails only for a MaxSize below 1.
		Constructor: func(ctx context.Context) (C, error) {
			ctx, cancel := context.WithTimeout(ctx, timeout)
			defer cancel()
			return open(ctx)
		},
		Destructor: C.Close,
		MaxSize:    math.MaxInt32,
	})
	return Pool[C]{pool, timeout}
}

// Use runs work on a connection, and keeps that for reuse if work says so. It
// returns an error only if there is no connection to be had.
func (p Pool[C]) Use(ctx context.Context, work func(context.Context, C) (reuse bool)) error {
	lent, err := p.pool.Acquire(ctx)
	for err == nil && !lent.Value().Alive() {
		lent.Destroy()
		lent, err = p.pool.Acquire(ctx)
	}
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, p.timeout)
	defer cancel()
	closeOnce := sync.OnceFunc(lent.Value().Close)
	stop := context.AfterFunc(ctx, closeOnce)
	if reuse := work(ctx, lent.Value()); stop() && reuse {
		lent.Release()
		return nil
	}
	// Destroy would close it in the background, after the write has returned.
	lent.Hijack()
	closeOnce()
	return nil
}

// Close closes every connection, and waits for those in use.
func (p Pool[C]) Close() { p.pool.Close() }
