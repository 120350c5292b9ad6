package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/benchmarks/internal/rig"
	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/migrations"
)

// counts are a workload's totals, by name. A missing one is zero.
type counts map[string]int64

const (
	roundTrips    = "round trips"
	notifications = "pg_notify"
	// A statement's leading keyword follows one of these. A nested one runs inside a function.
	topLevel, nested = "top-level ", "nested "

	inserted   = "tuples inserted"
	updated    = "tuples updated"
	hotUpdated = "tuples HOT-updated"
	deleted    = "tuples deleted"
	walRecords = "WAL records"
	walBytes   = "WAL bytes"
	// claimPages is an average over all claims but a subscriber's first, which has to find its place.
	claimPages = "pages per claim"
)

type result struct {
	workload
	cost
}

// cost is what it took to handle some messages.
type cost struct {
	messages int
	counts   counts
	took     time.Duration
}

func measureAll(ctx context.Context, server *pgserver.Server, chosen []workload) ([]result, error) {
	var results []result
	for _, w := range chosen {
		err := withMeter(ctx, server, func(ctx context.Context, m *meter) error {
			err := w.run(ctx, m)
			results = append(results, result{w, m.cost})
			return err
		})
		if err != nil {
			return nil, fmt.Errorf("%s: %w", w.name, err)
		}
	}
	return results, nil
}

// meter counts what is done in a freshly migrated database.
type meter struct {
	db *rig.Database
	// pool is for the code under test. The statements and round trips of uncounted are left out.
	pool, uncounted *pgxpool.Pool

	trips atomic.Int64
	// The first claim's share of the pages, and any error in reading it.
	firstClaim    *claims
	firstClaimErr error

	cost
}

func withMeter(ctx context.Context, server *pgserver.Server, use func(context.Context, *meter) error) (err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, 3*time.Minute, errors.New("the workload is stuck"))
	defer cancel()
	m := &meter{}
	if m.db, err = rig.NewDatabase(ctx, server); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.db.Drop(ctx)) }()
	if m.uncounted, err = m.db.Pool(ctx, 3, rig.Setting("pg_stat_statements.track", "none")); err != nil {
		return err
	}
	if _, err := migrations.Up(ctx, m.uncounted, migrations.Config{}); err != nil {
		return err
	}
	if _, err := m.uncounted.Exec(ctx, "CREATE EXTENSION pg_stat_statements"); err != nil {
		return err
	}
	if m.pool, err = m.db.Pool(ctx, 3, m.countRoundTrips, neverPing); err != nil {
		return err
	}
	return errors.Join(use(ctx, m), context.Cause(ctx))
}

// neverPing turns off the pool's check of connections, which goes by the clock.
func neverPing(cfg *pgxpool.Config) {
	cfg.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return false }
}

// countRoundTrips counts writes: pgx sends each request whole, and then waits for its answer.
func (m *meter) countRoundTrips(cfg *pgxpool.Config) {
	dial := cfg.ConnConfig.DialFunc
	cfg.ConnConfig.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return countedConn{conn, &m.trips}, nil
	}
}

type countedConn struct {
	net.Conn
	writes *atomic.Int64
}

func (c countedConn) Write(p []byte) (int, error) {
	c.writes.Add(1)
	return c.Conn.Write(p)
}

// onEachConnection calls warm once per connection of the pool, with all the others taken.
func (m *meter) onEachConnection(ctx context.Context, warm func() error) error {
	taken := m.pool.AcquireAllIdle(ctx)
	defer func() {
		for _, conn := range taken {
			conn.Release()
		}
	}()
	for i, conn := range taken {
		conn.Release()
		if err := warm(); err != nil {
			return fmt.Errorf("warm up: %w", err)
		}
		again, err := m.pool.Acquire(ctx)
		if err != nil {
			return err
		}
		taken[i] = again
	}
	return nil
}

// inCallersTransaction leaves out the round trips of BEGIN and COMMIT, which an
// application makes with or without an outbox.
func (m *meter) inCallersTransaction(ctx context.Context, work func(pgx.Tx) error) error {
	var inside int64
	before := m.trips.Load()
	err := pgx.BeginFunc(ctx, m.pool, func(tx pgx.Tx) error {
		began := m.trips.Load()
		err := work(tx)
		inside = m.trips.Load() - began
		return err
	})
	m.trips.Store(before + inside)
	return err
}

// count runs work, which handles that many messages, and keeps what it cost.
func (m *meter) count(ctx context.Context, messages int, work func() error) error {
	before, err := m.writes(ctx)
	if err != nil {
		return err
	}
	if _, err := m.uncounted.Exec(ctx, "SELECT pg_stat_statements_reset()"); err != nil {
		return err
	}
	m.trips.Store(0)
	began := time.Now()
	if err := work(); err != nil {
		return err
	}
	m.cost = cost{messages: messages, took: time.Since(began), counts: counts{roundTrips: m.trips.Load()}}

	if err := errors.Join(m.countStatements(ctx), m.countPages(ctx)); err != nil {
		return err
	}
	after, err := m.writes(ctx)
	for name := range after {
		if n := after[name] - before[name]; n != 0 {
			m.counts[name] = n
		}
	}
	return err
}

// writes returns the server's running totals of tuples and WAL.
func (m *meter) writes(ctx context.Context) (counts, error) {
	// A backend otherwise reports its statistics at most once a second.
	var err error
	for _, conn := range append(m.pool.AcquireAllIdle(ctx), m.uncounted.AcquireAllIdle(ctx)...) {
		_, failed := conn.Exec(ctx, "SELECT pg_stat_force_next_flush()")
		err = errors.Join(err, failed)
		conn.Release()
	}
	var n [6]int64
	err = errors.Join(err, m.uncounted.QueryRow(ctx, `
		SELECT t.*, w.wal_records, w.wal_bytes FROM pg_stat_wal w,
		(SELECT sum(n_tup_ins), sum(n_tup_upd), sum(n_tup_hot_upd), sum(n_tup_del) FROM pg_stat_user_tables) t`,
	).Scan(&n[0], &n[1], &n[2], &n[3], &n[4], &n[5]))
	return counts{inserted: n[0], updated: n[1], hotUpdated: n[2], deleted: n[3], walRecords: n[4], walBytes: n[5]}, err
}

func (m *meter) countStatements(ctx context.Context) error {
	var (
		text  string
		top   bool
		calls int64
	)
	rows, _ := m.uncounted.Query(ctx, "SELECT query, toplevel, calls FROM pg_stat_statements") // ForEachRow returns the error
	_, err := pgx.ForEachRow(rows, []any{&text, &top, &calls}, func() error {
		level := nested
		if top {
			level = topLevel
		}
		m.counts[level+keyword(text)] += calls
		if strings.Contains(text, "pg_notify(") {
			m.counts[notifications] += calls
		}
		return nil
	})
	return err
}

var leadingKeyword = regexp.MustCompile(`(?i)^(?:\s|--.*)*(SELECT|INSERT|UPDATE|DELETE|MERGE|WITH|COPY|BEGIN|COMMIT|ROLLBACK|SET|LISTEN|NOTIFY)\s`)

// keyword counts the rest as SELECT: they are PL/pgSQL expressions that hold a query.
func keyword(statement string) string {
	if match := leadingKeyword.FindStringSubmatch(statement + " "); match != nil {
		return strings.ToUpper(match[1])
	}
	return "SELECT"
}

// claims are the calls that found and leased messages, without the fetch of their payloads.
type claims struct{ calls, pages int64 }

func (m *meter) claims(ctx context.Context) (*claims, error) {
	var c claims
	err := m.uncounted.QueryRow(ctx, `
		SELECT sum(calls), sum(shared_blks_hit + shared_blks_read) FROM pg_stat_statements
		WHERE toplevel AND strpos(query, '._lease_batch(') > 0`).Scan(&c.calls, &c.pages)
	if err != nil {
		return nil, fmt.Errorf("count the pages that claims read: %w", err)
	}
	return &c, nil
}

// leased is the subscriber's hook. The next claim waits for it.
func (m *meter) leased(ctx context.Context) {
	if m.firstClaim == nil && m.firstClaimErr == nil {
		m.firstClaim, m.firstClaimErr = m.claims(ctx)
	}
}

func (m *meter) countPages(ctx context.Context) error {
	if m.firstClaim == nil {
		return m.firstClaimErr
	}
	all, err := m.claims(ctx)
	if err == nil {
		m.counts[claimPages] = (all.pages - m.firstClaim.pages) / max(all.calls-m.firstClaim.calls, 1)
	}
	return err
}
