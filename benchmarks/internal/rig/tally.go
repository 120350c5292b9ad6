package rig

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/subscriber"
)

// Tally checks a load's deliveries by id: each once, and in order within a key.
// No fault is injected, so a repeat counts as wrong. It is safe for concurrent use.
type Tally struct {
	seen      []atomic.Bool
	lastOfKey []atomic.Int64 // 1 + the number of the key's latest message
	distinct  atomic.Int64
	problem   atomic.Pointer[error]
}

// NewTally expects the messages of load, or a prefix of them.
func NewTally(load Load) *Tally {
	return &Tally{seen: make([]atomic.Bool, load.Messages), lastOfKey: make([]atomic.Int64, load.Keys)}
}

// Add records a delivery and returns the message's number, or 0 for a foreign id.
func (t *Tally) Add(id string) int {
	digits, ours := strings.CutPrefix(id, idPrefix)
	n, err := strconv.Atoi(digits)
	switch {
	case !ours || err != nil || n < 0 || n >= len(t.seen):
		t.complain("message %q was delivered but never published", id)
		return 0
	case t.seen[n].Swap(true):
		t.complain("message %d was delivered twice", n)
		return n
	case len(t.lastOfKey) > 0 && t.lastOfKey[n%len(t.lastOfKey)].Swap(int64(n+1)) > int64(n):
		t.complain("message %d was delivered after a later one of its key", n)
	}
	t.distinct.Add(1)
	return n
}

// Handle is a handler that does nothing but [Tally.Add].
func (t *Tally) Handle(_ context.Context, m *subscriber.Message) error {
	t.Add(m.ID)
	return nil
}

// AddRows records the ids that query selects.
func (t *Tally) AddRows(ctx context.Context, pool *pgxpool.Pool, query string) error {
	var id string
	rows, _ := pool.Query(ctx, query) // ForEachRow returns the error
	_, err := pgx.ForEachRow(rows, []any{&id}, func() error {
		t.Add(id)
		return nil
	})
	return err
}

func (t *Tally) complain(format string, args ...any) {
	err := fmt.Errorf(format, args...)
	t.problem.CompareAndSwap(nil, &err)
}

// Delivered is how many different messages have arrived.
func (t *Tally) Delivered() int { return int(t.distinct.Load()) }

// Check returns an error unless exactly the first n messages were delivered.
func (t *Tally) Check(n int) error {
	if problem := t.problem.Load(); problem != nil {
		return *problem
	}
	for i := range n {
		if !t.seen[i].Load() {
			return fmt.Errorf("message %d was not delivered; %d of %d were", i, t.Delivered(), n)
		}
	}
	if t.Delivered() != n {
		return fmt.Errorf("%d messages were delivered, but only %d published", t.Delivered(), n)
	}
	return nil
}

// Await returns once n messages have been delivered.
func (t *Tally) Await(ctx context.Context, n int) error {
	if err := Until(ctx, func() (bool, error) { return t.Delivered() >= n, nil }); err != nil {
		return fmt.Errorf("%d of %d messages were delivered: %w", t.Delivered(), n, err)
	}
	return nil
}

// Until asks every millisecond until done says yes or fails, or ctx ends.
func Until(ctx context.Context, done func() (bool, error)) error {
	for {
		if yes, err := done(); yes || err != nil {
			return err
		}
		if err := Sleep(ctx, time.Millisecond); err != nil {
			return err
		}
	}
}

// Sleep returns early, with the cause, if ctx ends.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
