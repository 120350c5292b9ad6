package main

import (
	"encoding/json"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/test/testenv"
)

func TestMigrateLifeCycle(t *testing.T) {
	t.Parallel()
	databaseURL := testenv.Database(t)
	pool := testenv.Connect(t, databaseURL)
	expect := func(line string, code int, want string) {
		t.Helper()
		got := postern(t, "", append([]string{"migrate", "--database-url", databaseURL}, strings.Fields(line)...)...)
		require.Equal(t, code, got.code, got)
		require.Contains(t, got.stdout+got.stderr, want)
	}
	expect("status", exitFailure, "run postern migrate up")
	expect("up", exitOK, "Installed")
	expect("up", exitOK, "up to date")
	expect("status", exitOK, "ready to use")

	_, err := pool.Exec(t.Context(), "SELECT postern.publish('orders', 'x'::text); CREATE INDEX extra ON postern.messages (id)")
	require.NoError(t, err)
	expect("status", exitFailure, "index messages.extra")
	expect("down", exitFailure, "1 waiting, 0 dead; deliver them first, or pass --force")
	expect("down --force --schema=", exitUsage, "--schema is empty")
	expect("down --force", exitOK, "Removed")
	expect("down", exitOK, "not installed")
}

func TestMigrateSQLInstallsThroughPsql(t *testing.T) {
	t.Parallel()
	databaseURL := testenv.Database(t)
	psql := exec.Command(testenv.Need(t, "psql"), "--no-psqlrc", "--single-transaction", "-v", "ON_ERROR_STOP=1", "--file=-", databaseURL)
	psql.Stdin = strings.NewReader(postern(t, "", "migrate", "sql", "--unlogged", "--schema", "Out Box").stdout)
	out, err := psql.CombinedOutput()
	require.NoError(t, err, "%s", out)

	got := postern(t, "", "migrate", "status", "--json", "--schema", "Out Box", "--database-url", databaseURL)
	require.Equal(t, exitOK, got.code, got)
	var report schemaReport
	require.NoError(t, json.Unmarshal([]byte(got.stdout), &report))
	require.True(t, report.Unlogged)
	require.Equal(t, report.Latest, report.Version)
}
