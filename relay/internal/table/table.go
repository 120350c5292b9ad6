// Package table is what the PostgreSQL and MySQL sinks share: their settings,
// the row that a message becomes, and one transaction per batch.
package table

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/postern-outbox/postern/internal/sinkurl"
	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/ordered"
)

// The write modes.
const (
	InsertIgnore = "insert_ignore"
	Merge        = "merge"
	Append       = "append"
)

// Columns are those that a sink fills, in the order of [Row]'s fields.
var Columns = []string{"row_key", "id", "origin", "position", "subject", "key", "headers", "time", "encoding", "payload"}

// Settings are the settings common to table sinks.
type Settings struct {
	Table, Mode, Key string
	Create           bool
	Timeout          time.Duration
}

// ReadSettings reads the settings from a URL.
func ReadSettings(u *sinkurl.URL) Settings {
	s := Settings{
		Table:   u.String("table"),
		Mode:    u.OneOf("mode", InsertIgnore, Merge, Append),
		Key:     u.String("key"),
		Create:  u.Bool("create", false),
		Timeout: u.Duration("timeout"),
	}
	if _, err := parseKey(s.Key); err != nil {
		u.Fail("key", keyForms)
	}
	return s
}

// Table is a table's checked settings.
type Table struct {
	Settings
	// Name holds the table's schema or database, if given, and its own name.
	Name   []string
	rowKey keyFunc
}

// New checks the settings and fills in their defaults.
func New(s Settings) (*Table, error) {
	s.Table = cmp.Or(s.Table, "postern_records")
	s.Mode = cmp.Or(s.Mode, InsertIgnore)
	s.Timeout = cmp.Or(s.Timeout, 30*time.Second)
	name := strings.Split(s.Table, ".")
	if len(name) > 2 || slices.ContainsFunc(name, func(part string) bool { return part == "" || len(part) > 63 || strings.ContainsRune(part, 0) }) {
		return nil, errors.New("table must be NAME or SCHEMA.NAME, each of 1 to 63 bytes")
	}
	if s.Mode != InsertIgnore && s.Mode != Merge && s.Mode != Append {
		return nil, fmt.Errorf("mode must be %s, %s or %s", InsertIgnore, Merge, Append)
	}
	if s.Timeout < 0 {
		return nil, errors.New("timeout must not be negative")
	}
	rowKey, err := parseKey(s.Key)
	return &Table{Settings: s, Name: name, rowKey: rowKey}, err
}

// Fault says who is to blame for a database's error.
type Fault int

const (
	// Destination means that the database is down or set up wrongly.
	Destination Fault = iota
	// MissingTable means that the table does not exist.
	MissingTable
	// Conflict means that another transaction got in the way.
	Conflict
	// BadRow means that some row can never be stored.
	BadRow
	// RefusedRow means that some row broke a rule that may yet change, such as a
	// foreign key.
	RefusedRow
)

// Database is what differs between the table sinks.
type Database struct {
	// Insert stores the rows in one transaction.
	Insert func(context.Context, []*Row) error
	// Create creates the table if it does not exist.
	Create func(context.Context) error
	// Classify judges an error of Insert.
	Classify func(error) Fault
}

// Write implements [relay.Sink.Write]. A batch takes one transaction, unless a
// bad row must be found by halving it.
func (t *Table) Write(ctx context.Context, db Database, batch []relay.Message) []error {
	return ordered.Writer[*Row]{
		Prepare:  t.row,
		Together: ordered.Always[*Row],
		Send: func(ctx context.Context, rows []*Row) []error {
			return ordered.All(len(rows), t.store(ctx, db, rows))
		},
	}.Write(ctx, batch)
}

func (t *Table) store(ctx context.Context, db Database, rows []*Row) error {
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	if t.Mode == Merge {
		rows = latest(rows)
	}
	const maxTries = 4
	for try := 1; ; try++ {
		err := db.Insert(ctx, rows)
		if err == nil {
			return nil
		}
		fault := db.Classify(err)
		err = fmt.Errorf("write to table %s: %w", t.Table, err)
		switch {
		case fault == BadRow:
			return ordered.Bisect(relay.Reject(err))
		case fault == RefusedRow:
			return ordered.Bisect(err)
		case fault == Conflict && try == maxTries:
			// Smaller transactions hold fewer locks, and one row cannot deadlock.
			return ordered.Bisect(relay.Unavailable(err))
		case fault == MissingTable && !t.Create:
			return relay.Unavailable(fmt.Errorf("%w: %s", err, createHint))
		case fault == Destination || try == maxTries:
			return relay.Unavailable(err)
		case fault == MissingTable:
			if err := db.Create(ctx); err != nil {
				return relay.Unavailable(fmt.Errorf("create table %s: %w", t.Table, err))
			}
		}
	}
}

// ErrMissing says that the table does not exist.
var ErrMissing = errors.New("the table does not exist")

const createHint = "create it, or set create=true"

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
