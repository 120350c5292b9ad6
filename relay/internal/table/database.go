package table

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Database is what differs between the table sinks.
type Database struct {
	// Inspect finds what no INSERT would complain of, such as a table that a
	// crash empties. It returns [ErrMissing] if there is no table.
	Inspect func(context.Context) (Access, error)
	// Diagnose tries what every write needs, with no row. If it succeeds, a
	// write that failed may have done so for one of its rows.
	Diagnose func(context.Context) error
	// Create creates the table if it does not exist.
	Create func(context.Context) error
	// Begin takes a connection for one transaction.
	Begin func(context.Context) (Tx, error)
	// Classify judges an error of a [Tx].
	Classify func(error) Fault
}

// Tx is one transaction.
type Tx interface {
	// Insert writes the rows as the mode says, and returns how many it wrote.
	Insert(ctx context.Context, rows []*Row) (written int, err error)
	// Find returns the stored rows that the database matches to these keys, with
	// the fields that access allows.
	Find(ctx context.Context, rowKeys []string, access Access) ([]*Row, error)
	// Commit returns once the rows that the transaction wrote or met are durable.
	// A row that it only met may be from a commit that no replica has yet.
	Commit(ctx context.Context) error
	// Close gives the connection back, having rolled back what is not committed.
	// failure is why, or nil.
	Close(ctx context.Context, failure error)
}

// Access says how much of the table the sink's role may read.
type Access int

// The kinds of access. A mode that drops repeats cannot work with less than ReadKeys.
const (
	ReadNothing Access = iota
	ReadKeys
	ReadRows
)

// Fault says what a database's error may be about.
type Fault int

const (
	// Destination means that the error cannot be about a row.
	Destination Fault = iota
	// MissingTable means that a table does not exist: the sink's, or a trigger's.
	MissingTable
	// Conflict means that another transaction got in the way.
	Conflict
	// TimedOut means that the server ended a statement for taking too long.
	TimedOut
	// BadRow means that some row can never be stored.
	BadRow
	// RefusedRow means that some row may have broken a rule that may yet change,
	// such as a foreign key or a row policy.
	RefusedRow
)

// ErrMissing says that the table does not exist.
var ErrMissing = errors.New("the table does not exist")

const createHint = "create it, or set create=true"

// LenientHint ends the error of a table that could lose messages.
const LenientHint = "or accept the risk of loss with strict=false"

// inspectionLasts bounds how long a change to the table can go unnoticed.
const inspectionLasts = time.Minute

type inspection struct {
	access Access
	at     time.Time
}

// prepare makes sure that the table is there and fit, as a rule from memory.
func (t *Table) prepare(ctx context.Context, db Database) (Access, error) {
	if last := t.inspected.Load(); last != nil && time.Since(last.at) < inspectionLasts {
		return last.access, nil
	}
	access, err := db.Inspect(ctx)
	if errors.Is(err, ErrMissing) {
		if !t.Create {
			return 0, fmt.Errorf("%w: %s", err, createHint)
		}
		if err := db.Create(ctx); err != nil {
			return 0, fmt.Errorf("create it: %w", err)
		}
		access, err = db.Inspect(ctx)
	}
	if err == nil {
		t.inspected.Store(&inspection{access, time.Now()})
	}
	return access, err
}

// CheckError words the failure of a sink's Check, if there is one.
func (t *Table) CheckError(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, ErrMissing):
		return fmt.Errorf("table %s does not exist: %s", t.Table, createHint)
	}
	return fmt.Errorf("check table %s: %w", t.Table, err)
}
