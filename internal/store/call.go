package store

import (
	"context"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// call is one statement. A pgx.Batch would follow the pool's query mode, so calls
// are encoded with pgx's types but sent as unnamed statements.
type call struct {
	sql  string
	args []any
	// scan, if set, reads each row.
	scan func(pgx.Rows) error
}

// Whatever takes the queue lock stands between these, whatever the server's default isolation.
var (
	begin  = call{sql: `BEGIN ISOLATION LEVEL READ COMMITTED`}
	commit = call{sql: `COMMIT`}
)

// into scans a row into targets.
func into(targets ...any) func(pgx.Rows) error {
	return func(rows pgx.Rows) error { return rows.Scan(targets...) }
}

// A type map caches its plans, and is not safe for concurrent use.
var typeMaps = sync.Pool{New: func() any { return pgtype.NewMap() }}

// send makes the calls in one round trip.
func (db *DB) send(ctx context.Context, calls ...call) error {
	types := typeMaps.Get().(*pgtype.Map)
	defer typeMaps.Put(types)
	var batch pgconn.Batch
	for _, c := range calls {
		params := make([][]byte, len(c.args))
		for i, arg := range c.args {
			var err error
			if params[i], err = types.Encode(0, pgtype.TextFormatCode, arg, []byte{}); err != nil {
				return err
			}
		}
		batch.ExecParams(c.sql, params, nil, nil, []int16{pgtype.BinaryFormatCode})
	}
	return db.run(ctx, &batch, func(i int, result *pgconn.ResultReader) error {
		if calls[i].scan == nil {
			return nil
		}
		for rows := pgx.RowsFromResultReader(types, result); rows.Next(); {
			if err := calls[i].scan(rows); err != nil {
				return err
			}
		}
		return nil
	})
}

// fromNow turns the database's microseconds into a local time, and null into the zero time.
func fromNow(microseconds pgtype.Int8) time.Time {
	if !microseconds.Valid {
		return time.Time{}
	}
	return time.Now().Add(time.Duration(microseconds.Int64) * time.Microsecond)
}
