package migrations_test

import (
	"context"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/migrations"
	"github.com/postern-outbox/postern/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// site is a schema that a test installs into. In its SQL, @ stands for the schema.
type site struct {
	t    *testing.T
	pool *pgxpool.Pool
	name string
}

// newSite returns a schema that does not exist yet.
func newSite(t *testing.T) site { return namedSite(t, testenv.Name()) }

func namedSite(t *testing.T, name string) site {
	s := site{t: t, pool: testenv.Pool(t), name: name}
	t.Cleanup(func() { s.exec("DROP SCHEMA IF EXISTS @ CASCADE") })
	return s
}

func installedSite(t *testing.T) site {
	s := newSite(t)
	s.up(migrations.Config{})
	return s
}

func (s site) sql(sql string) string {
	return strings.ReplaceAll(sql, "@", pgx.Identifier{s.name}.Sanitize())
}

func (s site) exec(sql string) {
	s.t.Helper()
	_, err := s.pool.Exec(context.Background(), s.sql(sql))
	require.NoError(s.t, err)
}

func (s site) count(sql string, args ...any) (n int) {
	s.t.Helper()
	require.NoError(s.t, s.pool.QueryRow(s.t.Context(), s.sql(sql), args...).Scan(&n))
	return n
}

// objects counts the schema's relations and functions.
func (s site) objects() int {
	return s.count(`SELECT count(*) FROM pg_namespace n,
		LATERAL (SELECT FROM pg_class WHERE relnamespace = n.oid UNION ALL SELECT FROM pg_proc WHERE pronamespace = n.oid) o
		WHERE nspname = $1`, s.name)
}

func (s site) up(cfg migrations.Config) migrations.Result {
	s.t.Helper()
	cfg.Schema = s.name
	result, err := migrations.Up(s.t.Context(), s.pool, cfg)
	require.NoError(s.t, err)
	return result
}

func (s site) differences(autovacuum *migrations.Autovacuum) (lines []string) {
	s.t.Helper()
	differences, err := migrations.Check(s.t.Context(), s.pool, migrations.CheckConfig{Schema: s.name, Autovacuum: autovacuum})
	require.NoError(s.t, err)
	for _, d := range differences {
		lines = append(lines, d.String())
	}
	return lines
}

func (s site) requireCurrent() {
	s.t.Helper()
	require.Empty(s.t, s.differences(&migrations.Autovacuum{}))
}
