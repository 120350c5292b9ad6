package table

import (
	"context"
	"errors"
	"fmt"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/ordered"
)

// Write implements [relay.Sink.Write]. A batch takes one transaction, unless a
// bad row must be found by halving it.
func (t *Table) Write(ctx context.Context, db Database, batch []relay.Message) []error {
	w := write{Table: t, db: db}
	return ordered.Writer[*Row]{
		Prepare:  t.row,
		Together: ordered.Always[*Row],
		Sampler:  &t.sampler,
		Send: func(ctx context.Context, rows []*Row) []error {
			return ordered.All(len(rows), w.store(ctx, rows))
		},
	}.Write(ctx, batch)
}

// write is one call of [Table.Write].
type write struct {
	*Table
	db Database
	// diagnosed says that the table has been found to take a write with no rows.
	diagnosed bool
}

// store returns the outcome of a round.
func (w *write) store(ctx context.Context, round []*Row) error {
	ctx, cancel := context.WithTimeout(ctx, w.Timeout)
	defer cancel()
	rows := round
	if w.Mode == Merge {
		rows = latest(round)
	}
	fault, err := w.tryAFewTimes(ctx, rows)
	if err == nil {
		return nil
	}
	if fault == RefusedRow && !w.diagnosed {
		if cause := w.db.Diagnose(ctx); cause != nil {
			fault, err = Destination, cause
		}
		w.diagnosed = true
	}
	err = fmt.Errorf("write to table %s: %w", w.Table.Table, err)
	switch fault {
	case BadRow:
		return ordered.Bisect(relay.Reject(err))
	case RefusedRow:
		return ordered.Bisect(err)
	case TimedOut:
		return ordered.TimedOut(len(round), err)
	}
	w.inspected.Store(nil)
	return relay.Unavailable(err)
}

// tryAFewTimes repeats a transaction whose failure a repeat may mend. Its fault is
// neither Conflict nor MissingTable.
func (w *write) tryAFewTimes(ctx context.Context, rows []*Row) (Fault, error) {
	const maxTries = 4
	for try := 1; ; try++ {
		fault, err := w.try(ctx, rows)
		switch {
		case errors.Is(err, errRekeyed):
			try-- // A row has only one spare key, so this ends.
		case fault != Conflict && fault != MissingTable:
			return fault, err
		case try == maxTries:
			// Smaller transactions hold fewer locks, and a trigger may need a table for one row only.
			return RefusedRow, err
		case fault == MissingTable:
			w.inspected.Store(nil)
		}
	}
}

func (w *write) try(ctx context.Context, rows []*Row) (fault Fault, err error) {
	access, err := w.prepare(ctx, w.db)
	if err == nil && w.unconfirmed.Load() {
		err = w.commitNothing(ctx)
	}
	if err != nil {
		return Destination, err
	}
	tx, err := w.db.Begin(ctx)
	if err != nil {
		return Destination, err
	}
	defer func() { tx.Close(ctx, err) }()
	written, err := tx.Insert(ctx, rows)
	if err == nil {
		err = w.confirm(ctx, tx, access, rows, written)
	}
	if err != nil {
		return w.classify(ctx, err), err
	}
	if err = tx.Commit(ctx); err == nil {
		return fault, nil
	}
	if fault = w.classify(ctx, err); fault == Destination || fault == TimedOut {
		w.unconfirmed.Store(true)
		return Destination, unconfirmed(err)
	}
	return fault, err // A deferred constraint, say.
}

// commitNothing waits until commits are confirmed again. Until then every retry
// would commit its rows on the primary alone, and in append mode add them again.
func (w *write) commitNothing(ctx context.Context) error {
	tx, err := w.db.Begin(ctx)
	if err != nil {
		return err
	}
	err = tx.Commit(ctx)
	tx.Close(ctx, err)
	if err != nil {
		return unconfirmed(err)
	}
	w.unconfirmed.Store(false)
	return nil
}

func unconfirmed(err error) error {
	return fmt.Errorf("the commit was not confirmed, as happens while a synchronous standby is down: %w", err)
}

func (w *write) classify(ctx context.Context, err error) Fault {
	switch {
	case errors.Is(err, errNotKept):
		return RefusedRow
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return TimedOut
	case ctx.Err() != nil:
		return Destination
	}
	return w.db.Classify(err)
}
