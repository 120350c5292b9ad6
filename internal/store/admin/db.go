// Package admin makes the database calls of administration and diagnosis. Its
// callers validate the input and word the results.
//
// A transaction's settings are local and its statements unnamed, so every call
// works behind a transaction pooler whatever the pool's query mode. Work on many
// rows commits in batches, because a batch holds the queue lock and subscribers
// wait for it.
package admin

import (
	"context"
	"fmt"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/internal/readiness"
	"github.com/postern-outbox/postern/internal/schema"
)

// A queue's statistics are nearly always wrong, so the planner is left only
// index scans and nested loops.
const pinned = `SET LOCAL jit = off; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
SET LOCAL enable_sort = off; SET LOCAL enable_incremental_sort = off; SET LOCAL enable_hashjoin = off;
SET LOCAL enable_mergejoin = off; SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL work_mem = '32MB';`

// A client that freezes must not keep a queue lock, or hold vacuum back.
const limited = `SET LOCAL lock_timeout = '10s'; SET LOCAL idle_in_transaction_session_timeout = '10s';`

// formats makes values travel as pgx reads and writes them, whatever the session's
// settings. A SQL_ASCII database may hold any bytes, and would refuse to send those as UTF8.
const formats = `SET LOCAL datestyle = 'ISO'; SET LOCAL bytea_output = 'hex'; SET LOCAL extra_float_digits = 1;
SELECT set_config('client_encoding', CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END, true);`

// batchRows bounds the rows that one transaction touches.
const batchRows = 1000

// DB is an outbox's database. It is safe for concurrent use.
type DB struct {
	pool   *pgxpool.Pool
	schema schema.Name
}

// New does not connect.
func New(pool *pgxpool.Pool, name schema.Name) *DB { return &DB{pool, name} }

// read runs f on one snapshot, with pinned plans.
func (db *DB) read(ctx context.Context, f func(transaction) error) error {
	return db.run(ctx, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;"+pinned+limited, f)
}

// write runs f with pinned plans, at the isolation level that the queue lock needs.
func (db *DB) write(ctx context.Context, f func(transaction) error) error {
	return db.run(ctx, "BEGIN ISOLATION LEVEL READ COMMITTED;"+pinned+limited, f)
}

// inspect runs f on the server's catalogs and statistics, with the planner left alone.
func (db *DB) inspect(ctx context.Context, f func(transaction) error) error {
	return db.run(ctx, "BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY;"+limited, f)
}

func (db *DB) run(ctx context.Context, begin string, f func(transaction) error) error {
	err := pgx.BeginTxFunc(ctx, db.pool, pgx.TxOptions{BeginQuery: begin + formats}, func(tx pgx.Tx) error {
		return f(transaction{tx, db.schema})
	})
	if readiness.SQLState(err) == pgerrcode.UntranslatableCharacter {
		return fmt.Errorf("%w; the database cannot hold this text, so leave the character out or use a UTF8 database", err)
	}
	return readiness.Explain(db.schema, err)
}

// runner is [DB.read], [DB.write] or [DB.inspect].
type runner func(context.Context, func(transaction) error) error

// collect runs one statement, and returns its rows by position.
func collect[T any](ctx context.Context, in runner, sql string, args ...any) (rows []T, err error) {
	err = singleStep(ctx, func() error {
		return in(ctx, func(tx transaction) error {
			rows, err = pgx.CollectRows(tx.query(ctx, sql, args...), pgx.RowToStructByPos[T])
			return err
		})
	})
	return rows, err
}

// value is collect for a statement that returns one value.
func value[T any](ctx context.Context, in runner, sql string, args ...any) (v T, err error) {
	err = singleStep(ctx, func() error {
		return in(ctx, func(tx transaction) error { return tx.queryRow(ctx, sql, args...).Scan(&v) })
	})
	return v, err
}

// change runs one statement through write, and returns how many rows it affected.
func (db *DB) change(ctx context.Context, sql string, args ...any) (rows int64, err error) {
	err = singleStep(ctx, func() error {
		return db.write(ctx, func(tx transaction) error {
			tag, err := tx.exec(ctx, sql, args...)
			rows = tag.RowsAffected()
			return err
		})
	})
	return rows, err
}

// transaction runs statements that may use the placeholders of [schema.Name.Render].
type transaction struct {
	tx     pgx.Tx
	schema schema.Name
}

func (t transaction) exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	return t.tx.Exec(ctx, t.schema.Render(sql), unnamed(args)...)
}

func (t transaction) queryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return t.tx.QueryRow(ctx, t.schema.Render(sql), unnamed(args)...)
}

// query leaves it to the rows to report a failure.
func (t transaction) query(ctx context.Context, sql string, args ...any) pgx.Rows {
	rows, _ := t.tx.Query(ctx, t.schema.Render(sql), unnamed(args)...)
	return rows
}

func unnamed(args []any) []any { return append([]any{pgx.QueryExecModeExec}, args...) }
