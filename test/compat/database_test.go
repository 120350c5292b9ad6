//go:build compat

package compat

import (
	"context"
	"encoding/base64"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/test/testenv"
)

// database is a database of one test's own.
type database struct {
	// pool is the superuser's, and url the superuser's too.
	pool *pgxpool.Pool
	url  string
	// owner is the URL of the role that migrates, which is no superuser.
	owner string
	roles []string
}

// roles holds the URL of a login for each job.
type roles struct{ publisher, subscriber, operator string }

func newDatabase(t *testing.T) *database {
	t.Helper()
	db := &database{}
	shared := testenv.Pool(t)
	t.Cleanup(func() { // runs after the database is dropped, and the grants with it
		for _, role := range db.roles {
			_, err := shared.Exec(context.Background(), "DROP ROLE "+role)
			require.NoError(t, err)
		}
	})
	db.url = testenv.Database(t)
	db.pool = testenv.Connect(t, db.url)
	db.owner = db.newRole(t)
	db.exec(t, "ALTER DATABASE "+db.pool.Config().ConnConfig.Database+" OWNER TO "+roleOf(t, db.owner))
	return db
}

// install returns a new database with the build's schema.
func (b *build) install(t *testing.T, flags ...string) *database {
	t.Helper()
	db := newDatabase(t)
	b.migrate(t, db, flags...)
	return db
}

func (b *build) migrate(t *testing.T, db *database, flags ...string) {
	t.Helper()
	b.run(t, db.owner, append([]string{"migrate", "up"}, flags...)...)
}

// newRole returns the URL of a login without rights.
func (db *database) newRole(t *testing.T) string {
	t.Helper()
	name, password := testenv.Name(), testenv.Name()
	db.exec(t, "CREATE ROLE "+name+" LOGIN PASSWORD '"+password+"'")
	db.roles = append(db.roles, name)
	u, err := url.Parse(db.url)
	require.NoError(t, err)
	u.User = url.UserPassword(name, password)
	return u.String()
}

func roleOf(t *testing.T, databaseURL string) string {
	t.Helper()
	u, err := url.Parse(databaseURL)
	require.NoError(t, err)
	return u.User.Username()
}

// grant makes roles that have what the release's manual tells operators to grant, and no more.
func (db *database) grant(t *testing.T, release *build) roles {
	t.Helper()
	manual := release.read(t, "docs/operations.md")
	role := func(job string) string {
		login := db.newRole(t)
		grants := regexp.MustCompile(`(?m)^(GRANT [^;]+ TO) `+job+`;`).FindAllStringSubmatch(manual, -1)
		require.NotEmpty(t, grants, "the manual of %s has no grants for the %s", release.name, job)
		for _, grant := range grants {
			db.exec(t, grant[1]+" "+roleOf(t, login))
		}
		return login
	}
	return roles{publisher: role("publisher"), subscriber: role("subscriber"), operator: role("operator")}
}

// eachPolicy runs test on an installation of the release, under both rules for
// who may execute a new function. Under the strict one, a role that got its
// grants before a migration cannot call the functions that the migration adds.
func eachPolicy(t *testing.T, release *build, test func(t *testing.T, db *database)) {
	for name, strict := range map[string]bool{"public may execute": false, "execute is revoked": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := newDatabase(t)
			if strict {
				db.exec(t, "ALTER DEFAULT PRIVILEGES FOR ROLE "+roleOf(t, db.owner)+" REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC")
			}
			release.migrate(t, db)
			test(t, db)
		})
	}
}

func (db *database) exec(t *testing.T, sql string, args ...any) {
	t.Helper()
	_, err := db.pool.Exec(t.Context(), sql, args...)
	require.NoError(t, err, sql)
}

// column returns the values of a query with one column.
func column[T any](t *testing.T, db *database, sql string, args ...any) []T {
	t.Helper()
	rows, _ := db.pool.Query(t.Context(), sql, args...) // CollectRows returns the error
	values, err := pgx.CollectRows(rows, pgx.RowTo[T])
	require.NoError(t, err, sql)
	return values
}

func (db *database) count(t *testing.T, from string) int {
	t.Helper()
	return column[int](t, db, "SELECT count(*) FROM "+from)[0]
}

func writeFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func keysFile(t *testing.T) string {
	t.Helper()
	return writeFile(t, "v1:"+base64.StdEncoding.EncodeToString([]byte(strings.Repeat("k", 32))))
}

// fill leaves messages in every state, a queue for each: see the client's fill.
func (b *build) fill(t *testing.T, as roles) {
	t.Helper()
	b.run(t, as.operator, "bind", "bound", "copied", "--subject", "bound.*")
	b.run(t, as.operator, "bind", "forwarded", "moved", "--move")
	b.run(t, as.operator, "pause", "paused")
	b.run(t, as.publisher, "publish", "forwarded", writeFile(t, `{"customer": "a"}`), "--key-field", "customer")
	start(t, nil, b.client, "fill", as.publisher, as.subscriber, keysFile(t)).succeed(t)
}

// asOwner does every job as the role that owns the tables.
func (db *database) asOwner() roles { return roles{db.owner, db.owner, db.owner} }
