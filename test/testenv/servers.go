package testenv

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/pgserver"
)

// Server starts a PostgreSQL of the test's own, to stop, crash or configure.
func Server(t testing.TB, cfg pgserver.Config) *pgserver.Server {
	t.Helper()
	server, err := pgserver.Start(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	return server
}

// PgBouncer puts a transaction pooler in front of server, for the length of the test.
func PgBouncer(t testing.TB, server *pgserver.Server) *pgserver.PgBouncer {
	t.Helper()
	Need(t, "pgbouncer")
	bouncer, err := server.PgBouncer(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, bouncer.Close()) })
	return bouncer
}
