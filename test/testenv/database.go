package testenv

import (
	"context"
	"crypto/rand"
	"log"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/migrations"
)

const (
	poolSize       = 10
	cleanupTimeout = time.Minute
)

// Name returns an identifier that no other test uses.
func Name() string { return "test_" + strings.ToLower(rand.Text()[:12]) }

// Pool returns a pool on the shared database that closes with the test.
func Pool(t testing.TB) *pgxpool.Pool {
	t.Helper()
	return Connect(t, URL(t))
}

// Connect returns a pool on any database that closes with the test.
func Connect(t testing.TB, databaseURL string, adjust ...func(*pgxpool.Config)) *pgxpool.Pool {
	t.Helper()
	pool, err := connect(databaseURL, adjust...)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func connect(databaseURL string, adjust ...func(*pgxpool.Config)) (*pgxpool.Pool, error) {
	cfg, err := pgxpool.ParseConfig(databaseURL)
	if err != nil {
		return nil, err
	}
	if !strings.Contains(databaseURL, "pool_max_conns") {
		cfg.MaxConns = poolSize
	}
	for _, f := range adjust {
		f(cfg)
	}
	return pgxpool.NewWithConfig(context.Background(), cfg)
}

// Schema returns the name of a fresh, migrated schema that is dropped after the test.
func Schema(t testing.TB, pool *pgxpool.Pool) string {
	t.Helper()
	name := Name()
	_, err := migrations.Up(t.Context(), pool, migrations.Config{Schema: name})
	require.NoError(t, err)
	t.Cleanup(func() {
		// The test may have stopped its own server, and the schema goes with that.
		if err := execOnce(pool.Config().ConnConfig, "DROP SCHEMA IF EXISTS "+name+" CASCADE"); err != nil {
			t.Logf("drop schema %s: %v", name, err)
		}
	})
	return name
}

// Database returns the URL of a fresh, empty database on the shared server,
// which is dropped after the test.
func Database(t testing.TB) string {
	t.Helper()
	return database(t, "")
}

// EncodedDatabase is [Database] in an encoding such as LATIN1.
func EncodedDatabase(t testing.TB, encoding string) string {
	t.Helper()
	return database(t, " TEMPLATE template0 LOCALE 'C' ENCODING '"+encoding+"'")
}

func database(t testing.TB, options string) string {
	t.Helper()
	databaseURL, drop, err := newDatabase(options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, drop()) })
	return databaseURL
}

// ExamplePool is for runnable examples, which have no test to fail. It returns
// a pool on a fresh database with the default schema migrated, and a function
// that removes both.
func ExamplePool() (pool *pgxpool.Pool, cleanup func()) {
	must := func(err error) {
		if err != nil {
			log.Panicf("testenv: %v", err)
		}
	}
	databaseURL, drop, err := newDatabase("")
	must(err)
	pool, err = connect(databaseURL)
	must(err)
	_, err = migrations.Up(context.Background(), pool, migrations.Config{})
	must(err)
	return pool, func() {
		pool.Close()
		must(drop())
	}
}

func newDatabase(options string) (databaseURL string, drop func() error, err error) {
	shared, err := sharedURL()
	if err != nil {
		return "", nil, err
	}
	cfg, err := pgxpool.ParseConfig(shared)
	if err != nil {
		return "", nil, err
	}
	u, err := url.Parse(shared)
	if err != nil {
		return "", nil, err
	}
	name := Name()
	u.Path = name
	drop = func() error { return execOnce(cfg.ConnConfig, "DROP DATABASE "+name+" WITH (FORCE)") }
	return u.String(), drop, execOnce(cfg.ConnConfig, "CREATE DATABASE "+name+options)
}

// execOnce uses a connection of its own, so it works whatever became of the test's pool.
func execOnce(cfg *pgx.ConnConfig, sql string) error {
	ctx, cancel := context.WithTimeout(context.Background(), cleanupTimeout)
	defer cancel()
	conn, err := pgx.ConnectConfig(ctx, cfg)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	return conn.PgConn().Exec(ctx, sql).Close()
}
