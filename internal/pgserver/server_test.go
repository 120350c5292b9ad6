package pgserver

import (
	"net"
	"net/url"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	if os.Getenv(parentEnv) != "" {
		actAsParent()
	}
	goleak.VerifyTestMain(m)
}

func start(t *testing.T, cfg Config) *Server {
	t.Helper()
	s, err := Start(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

func ask(t *testing.T, databaseURL, sql string) string {
	t.Helper()
	value, err := query(t.Context(), databaseURL, sql)
	require.NoError(t, err)
	return value
}

func TestServerIsPrivateAndDurable(t *testing.T) {
	t.Parallel()
	s := start(t, Config{StatStatements: true, Settings: map[string]string{"cluster_name": `it's \ mine`}})
	for setting, want := range map[string]string{
		"listen_addresses":         "127.0.0.1",
		"unix_socket_directories":  "",
		"fsync":                    "on",
		"cluster_name":             `it's \ mine`,
		"pg_stat_statements.track": "all",
	} {
		require.Equal(t, want, ask(t, s.URL(), "SHOW "+setting), setting)
	}
	require.Equal(t, "t", ask(t, s.URL(), "SELECT count(*) > 0 FROM pg_stat_statements"))

	u, err := url.Parse(s.URL())
	require.NoError(t, err)
	u.User = url.UserPassword(superuser, "wrong")
	_, err = query(t.Context(), u.String(), "SELECT 1")
	require.ErrorContains(t, err, "password authentication failed")

	require.NoError(t, s.Close())
	require.NoDirExists(t, s.work.dir)
}

func TestRestartAndCrashKeepThePortAndTheCommits(t *testing.T) {
	t.Parallel()
	s := start(t, Config{NoFsync: true})
	databaseURL := s.URL()
	ask(t, databaseURL, "CREATE TABLE kept AS SELECT 1; CREATE UNLOGGED TABLE volatile AS SELECT 1")
	const counts = "SELECT (SELECT count(*) FROM kept) || ' ' || (SELECT count(*) FROM volatile)"

	require.NoError(t, s.Restart(t.Context()))
	require.Equal(t, "1 1", ask(t, databaseURL, counts))

	require.NoError(t, s.Crash(t.Context()))
	_, err := query(t.Context(), databaseURL, counts)
	require.Error(t, err)
	require.NoError(t, s.Start(t.Context()))
	require.Equal(t, "1 0", ask(t, databaseURL, counts), "recovery empties unlogged tables")
}

func TestSynchronousStandbyTakesOver(t *testing.T) {
	t.Parallel()
	primary := start(t, Config{NoFsync: true})
	if !exists(primary.bin.path("pg_basebackup")) && os.Getenv("CI") == "" {
		t.Skip("this PostgreSQL has no pg_basebackup")
	}
	standby, err := primary.Standby(t.Context(), StandbyConfig{Synchronous: true})
	require.NoError(t, err)
	defer standby.Close()
	require.Equal(t, "t", ask(t, standby.URL(), "SELECT pg_is_in_recovery()"))

	ask(t, primary.URL(), "CREATE TABLE kept AS SELECT 1 AS n")
	require.NoError(t, primary.Crash(t.Context()))
	require.NoError(t, standby.Promote(t.Context()))
	require.Equal(t, "2", ask(t, standby.URL(), "UPDATE kept SET n = n + 1 RETURNING n"))
}

func TestPgBouncerPoolsTransactionsForAnyRole(t *testing.T) {
	t.Parallel()
	s := start(t, Config{NoFsync: true})
	b, err := s.PgBouncer(t.Context())
	if err != nil && os.Getenv("CI") == "" && !exists("/usr/sbin/pgbouncer") {
		t.Skip(err)
	}
	require.NoError(t, err)
	defer b.Close()
	const backend = "SELECT pg_backend_pid()"
	require.Equal(t, ask(t, b.URL(), backend), ask(t, b.URL(), backend), "two clients share a backend")

	ask(t, s.URL(), "CREATE ROLE app LOGIN PASSWORD 'secret'")
	require.Equal(t, "app", ask(t, "postgres://app:secret@"+b.Addr()+"/postgres?sslmode=disable", "SELECT current_user"))
}

func TestTakenPortIsReported(t *testing.T) {
	t.Parallel()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()
	_, err = Start(t.Context(), Config{Port: taken.Addr().(*net.TCPAddr).Port})
	require.ErrorContains(t, err, "could not bind")
}
