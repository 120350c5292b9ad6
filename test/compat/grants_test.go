//go:build compat

package compat

import (
	"encoding/hex"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// After the upgrade, each build takes messages through every state and out again.
func TestReleasedGrantsSuffice(t *testing.T) {
	eachRelease(t, func(t *testing.T, release *build) {
		for _, b := range []*build{release, current} {
			for _, when := range []string{"before", "after"} {
				t.Run(b.name+" granted "+when, func(t *testing.T) {
					t.Parallel()
					eachPolicy(t, release, func(t *testing.T, db *database) {
						as := db.grant(t, release)
						current.migrate(t, db)
						if when == "after" {
							as = db.grant(t, release)
						}
						b.fill(t, as)
						require.Equal(t, filled, b.status(t, as.subscriber))
						b.run(t, as.subscriber, "dead", "list")
						b.deliverAll(t, db, as)

						b.run(t, as.operator, "unbind", "forwarded", "moved")
						db.exec(t, "SELECT postern.publish('forwarded', 'x'::text)")
						b.run(t, as.operator, "purge", "forwarded", "--yes")
						assert.Zero(t, db.count(t, "postern.messages"))
					})
				})
			}
		}
	})
}

func TestRolesGainNoPower(t *testing.T) {
	const privilegesSQL = `
		SELECT format('%s on %s.%s', privilege, relname, attname)
		FROM pg_class c JOIN pg_attribute ON attrelid = c.oid, unnest('{SELECT,INSERT,UPDATE}'::text[]) privilege
		WHERE relnamespace = 'postern'::regnamespace AND relkind IN ('r', 'p', 'v') AND attnum > 0 AND NOT attisdropped
		  AND has_column_privilege($1, c.oid, attnum, privilege) AND format('%s.%s is %s', relname, attname, format_type(atttypid, atttypmod)) = ANY ($2)
		UNION ALL
		SELECT format('%s on %s', privilege, relname) FROM pg_class c, unnest('{DELETE,TRUNCATE,TRIGGER}'::text[]) privilege
		WHERE relnamespace = 'postern'::regnamespace AND has_table_privilege($1, c.oid, privilege)
		  AND EXISTS (SELECT FROM unnest($2::text[]) known WHERE starts_with(known, relname || '.'))`
	eachRelease(t, func(t *testing.T, release *build) {
		eachPolicy(t, release, func(t *testing.T, db *database) {
			early := db.grant(t, release)
			release.fill(t, early)
			columns := column[string](t, db, columnsSQL)
			privileges := func(as roles) (all [][]string) {
				for _, login := range []string{as.publisher, as.subscriber, as.operator} {
					all = append(all, column[string](t, db, privilegesSQL+" ORDER BY 1", roleOf(t, login), columns))
				}
				return all
			}
			released := privileges(early)
			current.migrate(t, db)

			assert.Empty(t, column[string](t, db, `
				SELECT proname::text FROM pg_proc WHERE pronamespace = 'postern'::regnamespace AND prosecdef
				AND NOT EXISTS (SELECT FROM unnest(proconfig) setting WHERE starts_with(setting, 'search_path='))`),
				"a SECURITY DEFINER function must pin its search_path")

			reads, publishes := db.tryEverything(t, db.owner)
			require.NotEmpty(t, reads, "the trial finds no payload even for the owner")
			require.NotEmpty(t, publishes, "the trial publishes nothing even for the owner")
			for _, as := range []roles{early, db.grant(t, release)} {
				assert.Equal(t, released, privileges(as))
				reads, _ = db.tryEverything(t, as.publisher)
				assert.Empty(t, reads, "a publisher reads payloads")
				_, publishes = db.tryEverything(t, as.subscriber)
				assert.Empty(t, publishes, "a subscriber publishes")
			}
		})
	})
}

// tryEverything reads each column and calls each function as a role, and undoes
// it. It returns the statements that showed a payload of fill's, and those that
// added a message. The arguments are guesses by type, so this finds a function
// that lends its owner's rights to anyone, and replaces no test of that function.
func (db *database) tryEverything(t *testing.T, login string) (reads, publishes []string) {
	t.Helper()
	statements := column[string](t, db, `
		SELECT format('SELECT %I FROM postern.%I', attname, relname) FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
		WHERE relnamespace = 'postern'::regnamespace AND relkind IN ('r', 'p', 'v', 'm') AND attnum > 0 AND NOT attisdropped
		UNION ALL
		SELECT format('SELECT * FROM postern.%I(%s)', proname, (
			SELECT string_agg(format('%L::%s', CASE WHEN typcategory = 'A' THEN '{' || guess || '}' ELSE guess END, a.type::regtype), ', ' ORDER BY n)
			FROM unnest(proargtypes::oid[]) WITH ORDINALITY a(type, n) JOIN pg_type y ON y.oid = a.type,
			     LATERAL (SELECT CASE rtrim(a.type::regtype::text, '[]')
			         WHEN 'text' THEN queue WHEN 'bigint' THEN number WHEN 'integer' THEN '10' WHEN 'boolean' THEN 'true'
			         WHEN 'bytea' THEN '7' WHEN 'json' THEN '7' WHEN 'jsonb' THEN '7' WHEN 'interval' THEN '1 minute' END) g(guess)
			WHERE n <= pronargs - pronargdefaults))
		FROM pg_proc, (
			SELECT queue, token::text FROM postern.leases
			UNION ALL SELECT queue, min(seq)::text FROM postern.messages WHERE queue = 'waiting' GROUP BY queue
			UNION ALL SELECT queue, min(seq)::text FROM postern.dead_letters WHERE queue = 'dead' GROUP BY queue) known(queue, number)
		WHERE pronamespace = 'postern'::regnamespace`)
	messages := db.count(t, "postern.messages")
	const secret = "payload of"
	for _, statement := range statements {
		func() {
			tx, err := db.pool.Begin(t.Context())
			require.NoError(t, err)
			defer tx.Rollback(t.Context())
			_, err = tx.Exec(t.Context(), "SET LOCAL statement_timeout = '30s'; SET LOCAL SESSION AUTHORIZATION "+roleOf(t, login))
			require.NoError(t, err)
			var shown string
			if tx.QueryRow(t.Context(), fmt.Sprintf("SELECT coalesce(string_agg(r::text, ''), '') FROM (%s) r", statement)).Scan(&shown) != nil {
				return // refused
			}
			if strings.Contains(shown, secret) || strings.Contains(shown, hex.EncodeToString([]byte(secret))) {
				reads = append(reads, statement)
			}
			_, err = tx.Exec(t.Context(), "RESET SESSION AUTHORIZATION")
			require.NoError(t, err)
			var now int
			require.NoError(t, tx.QueryRow(t.Context(), "SELECT count(*) FROM postern.messages").Scan(&now))
			if now > messages {
				publishes = append(publishes, statement)
			}
		}()
	}
	return reads, publishes
}
