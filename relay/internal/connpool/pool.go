// Package connpool lends each write a connection of its own, and closes it when
// the write's context ends. That stops client libraries which ignore contexts,
// and leaves nothing in their buffers to be sent late and out of order.
package connpool

import (
	"context"
	"errors"
	"sync"
	"time"
)

// Conn is a connection. Close interrupts whatever is waiting on it.
type Conn interface {
	Alive() bool
	Close()
}

// Pool holds as many connections as were ever in use at once. Set its fields
// before the first use.
type Pool[C Conn] struct {
	Open func(context.Context) (C, error)
	// Timeout bounds each use, connecting included.
	Timeout time.Duration

	mu     sync.Mutex
	idle   []C
	closed bool
}

// Use runs work on a connection, and keeps that for reuse if work says so. It
// returns an error only if there is no connection to be had.
func (p *Pool[C]) Use(ctx context.Context, work func(context.Context, C) (reuse bool)) error {
	ctx, cancel := context.WithTimeout(ctx, p.Timeout)
	defer cancel()
	conn, err := p.take(ctx)
	if err != nil {
		return err
	}
	closeOnce := sync.OnceFunc(conn.Close)
	stop := context.AfterFunc(ctx, closeOnce)
	if reuse := work(ctx, conn); !stop() || !reuse || !p.keep(conn) {
		closeOnce()
	}
	return nil
}

func (p *Pool[C]) take(ctx context.Context) (C, error) {
	for {
		p.mu.Lock()
		var conn C
		closed, n := p.closed, len(p.idle)
		if n > 0 {
			conn, p.idle = p.idle[n-1], p.idle[:n-1]
		}
		p.mu.Unlock()
		switch {
		case closed:
			return conn, errors.New("the sink is closed")
		case n == 0:
			return p.Open(ctx)
		case conn.Alive():
			return conn, nil
		}
		conn.Close()
	}
}

func (p *Pool[C]) keep(conn C) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.closed {
		p.idle = append(p.idle, conn)
	}
	return !p.closed
}

// Close closes the idle connections now, and the others when their work ends.
func (p *Pool[C]) Close() {
	p.mu.Lock()
	idle := p.idle
	p.idle, p.closed = nil, true
	p.mu.Unlock()
	for _, conn := range idle {
		conn.Close()
	}
}
