package pgsink_test

import (
	"context"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/sinkenv"
	"github.com/postern-outbox/postern/test/testenv"
)

func TestSetUp(t *testing.T) {
	t.Parallel()
	server := testenv.Server(t, pgserver.Config{NoFsync: true})
	d := database(t, server.URL(), "false")
	exec(t, d, "REVOKE TEMPORARY ON DATABASE postgres FROM PUBLIC")
	// openAfter opens a sink on a new table, as a new role. Both are $t in setUp.
	openAfter := func(t *testing.T, setUp, copyMode, params string) (sink relay.Sink, name string) {
		name = newTable(t, d, "insert_ignore")
		exec(t, d, strings.ReplaceAll("CREATE ROLE $t LOGIN PASSWORD 'secret'; GRANT INSERT, SELECT (row_key) ON $t TO $t; "+setUp, "$t", name))
		return database(t, loginAs(t, server.URL(), name), copyMode).Open(t, "table="+name+params), name
	}

	t.Run("LeastRights", func(t *testing.T) {
		sink, _ := openAfter(t, "", "false", "")
		require.NoError(t, sink.Check(t.Context()))
		m := sinkenv.Message("s", "", "1")
		m.Position = "S:1"
		sinkenv.Write(t, sink, "stored stored", m, m)
	})
	t.Run("CheckFindsWhatFailsEveryRow", func(t *testing.T) {
		for _, c := range []struct{ setUp, copyMode, params, why string }{
			{"", "true", "", "TEMPORARY"},
			{"REVOKE INSERT ON $t FROM $t", "false", "", "permission denied"},
			{"REVOKE SELECT ON $t FROM $t", "false", "", "permission denied"},
			{"ALTER TABLE $t ADD n serial", "false", "", "grant USAGE"},
			{"ALTER TABLE $t ENABLE ROW LEVEL SECURITY", "false", "", "any INSERT"},
			{"ALTER TABLE $t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON $t FOR INSERT TO $t WITH CHECK (true)", "false", "", "any SELECT"},
			{"ALTER ROLE $t SET default_transaction_read_only = on", "false", "&target_session_attrs=primary", "read-only"},
		} {
			sink, _ := openAfter(t, c.setUp, c.copyMode, c.params)
			assert.ErrorContains(t, sink.Check(t.Context()), c.why)
			assert.Contains(t, sinkenv.Write(t, sink, "unavailable unavailable", sinkenv.Bulk("s", 2, 1)...), c.why)
		}
		sink, name := openAfter(t, "DROP TABLE $t; GRANT CREATE ON SCHEMA public TO $t", "true", "&create=true")
		assert.ErrorContains(t, sink.Check(t.Context()), "TEMPORARY")
		exec(t, d, "GRANT TEMPORARY ON DATABASE postgres TO "+name)
		require.NoError(t, sink.Check(t.Context()))
		exec(t, d, "CREATE TABLE "+name+" ()") // Check has left none.
	})
	t.Run("OneRowFailsAlone", func(t *testing.T) {
		const trigger = `CREATE FUNCTION $t() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN %s; RETURN NEW; END $$;
			CREATE TRIGGER t BEFORE INSERT ON $t FOR EACH ROW WHEN (NEW.subject = 'bad') EXECUTE FUNCTION $t()`
		setUps := []string{
			"ALTER TABLE $t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON $t USING (subject <> 'bad')",
			"ALTER TABLE $t ADD n text NOT NULL GENERATED ALWAYS AS (nullif(subject, 'bad')) STORED",
			`ALTER TABLE $t RENAME TO $t_1; CREATE TABLE $t (LIKE $t_1 INCLUDING ALL) PARTITION BY RANGE (row_key);
				CREATE TABLE $t_2 PARTITION OF $t FOR VALUES FROM ('queue') TO (MAXVALUE); GRANT ALL ON $t TO $t`,
		}
		for _, body := range []string{"RAISE SQLSTATE 'AB123'", "RAISE insufficient_privilege", "PERFORM FROM nowhere", "RAISE deadlock_detected"} {
			setUps = append(setUps, strings.Replace(trigger, "%s", body, 1))
		}
		for _, setUp := range setUps {
			sink, name := openAfter(t, setUp, "false", "")
			require.NoError(t, sink.Check(t.Context()), setUp)
			bad := sinkenv.Message("bad", "k", "2")
			bad.Origin = "elsewhere"
			sinkenv.Write(t, sink, "stored failed skipped stored", sinkenv.Message("s", "k", "1"), bad, sinkenv.Message("s", "k", "3"), sinkenv.Message("s", "", "4"))
			assert.Len(t, d.Read(t, name), 2)
		}
	})
	t.Run("AllRowsFailCheaply", func(t *testing.T) {
		sink, name := openAfter(t, `CREATE SEQUENCE $t_tries; GRANT USAGE ON $t_tries TO $t;
			ALTER TABLE $t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON $t USING (true) WITH CHECK (nextval('$t_tries') < 0)`, "false", "")
		assert.NotRegexp(t, "stored|rejected", sinkenv.Kinds(sink.Write(t.Context(), sinkenv.Bulk("s", 500, 1))))
		var tries int
		require.NoError(t, d.DB.QueryRowContext(t.Context(), "SELECT last_value FROM "+name+"_tries").Scan(&tries))
		assert.Less(t, tries, 20)
	})
	t.Run("Timeouts", func(t *testing.T) {
		const slow = `CREATE FUNCTION $t() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_sleep(NEW.subject::float); RETURN NEW; END $$;
			CREATE TRIGGER t BEFORE INSERT ON $t FOR EACH ROW EXECUTE FUNCTION $t(); GRANT TEMPORARY ON DATABASE postgres TO $t;`
		for _, copyMode := range []string{"false", "true"} {
			for setUp, params := range map[string]string{slow + "ALTER ROLE $t SET statement_timeout = '100ms'": "", slow: "&timeout=300ms"} {
				sink, _ := openAfter(t, setUp, copyMode, params)
				for _, err := range sink.Write(t.Context(), sinkenv.Bulk("0.01", 200, 1)) {
					require.ErrorIs(t, err, context.DeadlineExceeded)
					require.ErrorAs(t, err, new(*relay.UnavailableError))
				}
			}
		}
		sink, _ := openAfter(t, slow+"ALTER ROLE $t SET statement_timeout = '1s'", "false", "")
		sinkenv.Write(t, sink, "failed", sinkenv.Message("60", "", "1"))
	})
	t.Run("Encodings", func(t *testing.T) {
		for encoding, want := range map[string]string{"UTF8": "stored", "SQL_ASCII": "stored", "LATIN1": "rejected"} {
			u, err := url.Parse(server.URL())
			require.NoError(t, err)
			u.Path = testenv.Name()
			exec(t, d, "CREATE DATABASE "+u.Path+" TEMPLATE template0 ENCODING '"+encoding+"'")
			exec(t, d, "ALTER DATABASE "+u.Path+" SET client_encoding = 'LATIN1'")
			for _, copyMode := range []string{"false", "true"} {
				name, zoe, tokyo := "tëst_"+copyMode, sinkenv.Message("s", "Zoë", `"Zoë"`), sinkenv.Message("s", "東京", "東京")
				zoe.ID, zoe.Headers = "Zoë", map[string]string{"to": "Zoë"}
				sink := database(t, u.String(), copyMode).Open(t, "create=true&options=-c%20client_encoding=WIN1252&table="+name)
				sinkenv.Write(t, sink, "stored", zoe)
				text := sinkenv.Write(t, sink, "stored "+want, zoe, tokyo)
				stored := database(t, u.String()+"&client_encoding=UTF8", "false").Read(t, name)
				assert.Equal(t, []string{"Zoë", "Zoë", `"Zoë"`}, []string{stored[0].Key, stored[0].Headers["to"], string(stored[0].Payload)})
				if want == "stored" {
					assert.Equal(t, "東京", stored[1].Key)
				} else {
					assert.Contains(t, text, "LATIN1")
				}
			}
		}
	})
}
