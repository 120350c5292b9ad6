// Package admintx runs the transactions of administration and diagnosis.
//
// Their settings are local and their statements unnamed, so they work behind a
// transaction pooler whatever the pool's query mode.
package admintx

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/internal/schema"
)

// A queue's statistics are nearly always wrong, so the planner is left only
// index scans and nested loops.
const pinned = `SET LOCAL jit = off; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
SET LOCAL enable_sort = off; SET LOCAL enable_incremental_sort = off; SET LOCAL enable_hashjoin = off;
SET LOCAL enable_mergejoin = off; SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL work_mem = '32MB';`

// A client that freezes must not keep a queue's turn, or hold vacuum back.
const limited = `SET LOCAL lock_timeout = '10s'; SET LOCAL idle_in_transaction_session_timeout = '10s';`

// DB is an outbox's database.
type DB struct {
	Pool   *pgxpool.Pool
	Schema schema.Name
}

// Read runs f on one snapshot, with pinned plans.
func (db DB) Read(ctx context.Context, f func(Tx) error) error {
	return db.run(ctx, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;"+pinned+limited, f)
}

// Write runs f with pinned plans, at the isolation level that a queue's turn needs.
func (db DB) Write(ctx context.Context, f func(Tx) error) error {
	return db.run(ctx, "BEGIN ISOLATION LEVEL READ COMMITTED;"+pinned+limited, f)
}

// Inspect runs f on the server's catalogs and statistics, with the planner left alone.
func (db DB) Inspect(ctx context.Context, f func(Tx) error) error {
	return db.run(ctx, "BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY;"+limited, f)
}

func (db DB) run(ctx context.Context, begin string, f func(Tx) error) error {
	return pgx.BeginTxFunc(ctx, db.Pool, pgx.TxOptions{BeginQuery: begin}, func(tx pgx.Tx) error {
		return f(Tx{tx, db.Schema})
	})
}

// Tx is a transaction whose statements may use the placeholders of [schema.Name.Render].
type Tx struct {
	tx     pgx.Tx
	schema schema.Name
}

// Exec runs a statement for its effect.
func (t Tx) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	return t.tx.Exec(ctx, t.schema.Render(sql), unnamed(args)...)
}

// QueryRow runs a statement that returns one row.
func (t Tx) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return t.tx.QueryRow(ctx, t.schema.Render(sql), unnamed(args)...)
}

// Query runs a statement that returns rows. A failure is reported by the rows.
func (t Tx) Query(ctx context.Context, sql string, args ...any) pgx.Rows {
	rows, _ := t.tx.Query(ctx, t.schema.Render(sql), unnamed(args)...)
	return rows
}

func unnamed(args []any) []any { return append([]any{pgx.QueryExecModeExec}, args...) }
