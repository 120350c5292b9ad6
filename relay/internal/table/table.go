// Package table is what the PostgreSQL and MySQL sinks share: their settings,
// the row that a message becomes, and one transaction per batch.
//
// A row counts as stored only if the database says that it wrote it, or the same
// transaction finds it there; and only once that transaction's commit is as
// durable as one that writes.
package table

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/postern-outbox/postern/internal/sinkurl"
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
	Create, Lenient  bool
	Timeout          time.Duration
}

// ReadSettings reads the settings from a URL.
func ReadSettings(u *sinkurl.URL) Settings {
	s := Settings{
		Table:   u.String("table"),
		Mode:    u.OneOf("mode", InsertIgnore, Merge, Append),
		Key:     u.String("key"),
		Create:  u.Bool("create", false),
		Lenient: !u.Bool("strict", true),
		Timeout: u.Duration("timeout"),
	}
	if _, err := parseKey(s.Key); err != nil {
		u.Fail("key", keyForms)
	}
	return s
}

// Table is a table's checked settings, and what a sink has learnt of it.
type Table struct {
	Settings
	// Name holds the table's schema or database, if given, and its own name.
	Name   []string
	rowKey keyFunc

	sampler ordered.Sampler
	// inspected is nil until the table has been inspected, and after a failure.
	inspected atomic.Pointer[inspection]
	// unconfirmed says that the last commit has an unknown outcome.
	unconfirmed atomic.Bool
}

// New checks the settings and fills in their defaults.
func New(s Settings) (*Table, error) {
	s.Table = cmp.Or(s.Table, "postern_records")
	s.Key = cmp.Or(s.Key, "id")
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
