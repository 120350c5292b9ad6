//go:build compat

package compat

import (
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/test/testenv"
)

const (
	signaturesSQL = `
		SELECT format('%s(%s) returns %s', proname, pg_get_function_arguments(oid), pg_get_function_result(oid))
		FROM pg_proc WHERE pronamespace = 'postern'::regnamespace`
	definitionsSQL = `SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'postern'::regnamespace ORDER BY 1`
	columnsSQL     = `
		SELECT format('%s.%s is %s', relname, attname, format_type(atttypid, atttypmod))
		FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
		WHERE relnamespace = 'postern'::regnamespace AND relkind IN ('r', 'p', 'v') AND attnum > 0 AND NOT attisdropped`
)

func (db *database) schemaFacts(t *testing.T) facts {
	return facts{}.add(column[string](t, db, signaturesSQL)...).add(column[string](t, db, columnsSQL)...)
}

// schemaVersion also requires that the build finds no drift.
func (b *build) schemaVersion(t *testing.T, db *database) int {
	t.Helper()
	var status struct{ Version int }
	require.NoError(t, json.Unmarshal([]byte(b.run(t, db.owner, "migrate", "status", "--json")), &status))
	return status.Version
}

func TestSQLFunctions(t *testing.T) {
	eachRelease(t, func(t *testing.T, release *build) {
		db, fresh := release.install(t), current.install(t)
		released, version := db.schemaFacts(t), release.schemaVersion(t, db)
		requireKept(t, released, fresh.schemaFacts(t))

		definitions, latest := column[string](t, fresh, definitionsSQL), current.schemaVersion(t, fresh)
		if !slices.Equal(column[string](t, db, definitionsSQL), definitions) {
			require.Greater(t, latest, version,
				"migrations/functions differs from what the release installs, and only a new step in migrations/sql makes an upgrade apply it")
		}

		scripted := release.install(t)
		if latest > version {
			script := current.run(t, scripted.owner, "migrate", "sql", "--from", strconv.Itoa(version))
			_, err := testenv.Connect(t, scripted.owner).Exec(t.Context(), script)
			require.NoError(t, err)
		}
		current.migrate(t, db)
		for _, upgraded := range []*database{db, scripted} {
			requireKept(t, released, upgraded.schemaFacts(t))
			assert.Equal(t, definitions, column[string](t, upgraded, definitionsSQL), "an upgrade and a new installation differ")
			assert.Equal(t, latest, current.schemaVersion(t, upgraded))
		}
	})
}

func TestReleasedMigrationsAreFrozen(t *testing.T) {
	eachRelease(t, func(t *testing.T, release *build) {
		paths, err := fs.Glob(os.DirFS(release.source), "migrations/sql/*")
		require.NoError(t, err)
		require.NotEmpty(t, paths)
		for _, path := range paths {
			assert.Equal(t, release.read(t, path), current.read(t, path), "%s is released: make the change in a new step", filepath.Base(path))
		}
	})
}

// A migration locks publishers out until it commits, so its work must not grow with the table.
func TestMigrationLeavesAMillionMessagesAlone(t *testing.T) {
	const (
		rows = 1_000_000
		// The planner may look at the ends of an index.
		glance = 100

		filesSQL = `
			SELECT format('%s is in file %s', relname, relfilenode) FROM pg_class
			WHERE oid = 'postern.messages'::regclass
			   OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = 'postern.messages'::regclass)
			ORDER BY 1`
		touchedSQL = `
			SELECT seq_tup_read + n_tup_ins + n_tup_upd + n_tup_del
			     + (SELECT sum(idx_tup_read)::bigint FROM pg_stat_user_indexes i WHERE i.relid = t.relid)
			FROM pg_stat_user_tables t WHERE relid = 'postern.messages'::regclass`
	)
	eachRelease(t, func(t *testing.T, release *build) {
		db := release.install(t)
		// A session has reported its statistics by the time it is gone.
		touched := func() int {
			await(t, "the owner's sessions have ended", func() bool {
				return db.count(t, "pg_stat_activity WHERE usename = '"+roleOf(t, db.owner)+"'") == 0
			})
			return column[int](t, db, touchedSQL)[0]
		}
		asOwner := func(sql string, args ...any) {
			pool := testenv.Connect(t, db.owner)
			defer pool.Close()
			_, err := pool.Exec(t.Context(), sql, args...)
			require.NoError(t, err)
		}
		asOwner(`
			INSERT INTO postern.messages (created_at, queue, id, payload, key, parked, due_at, attempts)
			SELECT now(), 'orders', n::text, 'x', CASE WHEN n % 2 = 0 THEN (n % 1000)::text END, n % 100 = 0,
			       CASE WHEN n % 100 = 1 THEN now() + interval '1 hour' END, (n % 100 < 2)::integer
			FROM generate_series(1, $1::integer) n`, rows)
		files, before := column[string](t, db, filesSQL), touched()

		began := time.Now()
		current.migrate(t, db)
		t.Logf("migrate up took %v with %d messages", time.Since(began).Round(time.Millisecond), rows)

		assert.Equal(t, files, column[string](t, db, filesSQL), "the migration rewrote or indexed messages")
		after := touched()
		assert.LessOrEqual(t, after-before, glance, "the migration read or changed rows of messages")

		asOwner("SELECT count(payload) FROM postern.messages")
		require.GreaterOrEqual(t, touched()-after, rows, "the statistics miss a scan, so they prove nothing")
	})
}
