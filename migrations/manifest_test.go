package migrations_test

import (
	"flag"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/migrations"
)

var update = flag.Bool("update", false, "rewrite manifest.tsv from the SQL")

func TestManifestMatchesTheSQL(t *testing.T) {
	t.Parallel()
	durable, unlogged := installedSite(t), newSite(t)
	unlogged.up(migrations.Config{Unlogged: true})
	live, err := migrations.RenderManifest(t.Context(), durable.pool, durable.name, unlogged.name)
	require.NoError(t, err)
	if *update {
		require.NoError(t, os.WriteFile("manifest.tsv", []byte(live), 0o644))
	}
	stored, err := os.ReadFile("manifest.tsv")
	require.NoError(t, err)
	require.Equal(t, live, string(stored), "run: go generate ./migrations")
}
