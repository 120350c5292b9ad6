package pgsink_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/backoff"
	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/sinkenv"
	"github.com/postern-outbox/postern/relay/internal/table/tabletest"
	"github.com/postern-outbox/postern/test/testenv"
)

// newTable has a sink create a table, and returns its name.
func newTable(t *testing.T, d tabletest.Database, mode string) string {
	name := testenv.Name()
	sinkenv.Write(t, d.Open(t, "create=true&table="+name+"&mode="+mode), "stored", sinkenv.Message("s", "", "0"))
	exec(t, d, "DELETE FROM "+name)
	return name
}

func storesNothing(t *testing.T, sink relay.Sink, batch []relay.Message, name string) {
	t.Helper()
	for _, kind := range sinkenv.Kinds(sink.Write(t.Context(), batch)) {
		require.Equal(t, "unavailable", kind, name)
	}
}

func TestNothingIsStoredWithoutTheSynchronousStandby(t *testing.T) {
	t.Parallel()
	// Neither default may get in the way.
	primary := testenv.Server(t, pgserver.Config{NoFsync: true, Settings: map[string]string{"synchronous_commit": "local", "client_min_messages": "error"}})
	standby, err := primary.Standby(t.Context(), pgserver.StandbyConfig{Synchronous: true})
	require.NoError(t, err)
	t.Cleanup(func() { _ = standby.Close() })
	admin, pooled := database(t, primary.URL(), "false"), testenv.PgBouncer(t, primary).URL()

	type route struct {
		d           tabletest.Database
		mode, table string
		sink        relay.Sink
	}
	open := func(r route, timeout string) relay.Sink {
		return r.d.Open(t, "mode="+r.mode+"&table="+r.table+"&timeout="+timeout)
	}
	routes := map[string]route{}
	for _, mode := range []string{"insert_ignore", "merge", "append"} {
		for way, d := range map[string]tabletest.Database{
			"": admin, " by copy": database(t, primary.URL(), "true"), " through PgBouncer": database(t, pooled, "false"),
		} {
			r := route{d: d, mode: mode, table: newTable(t, admin, mode)}
			r.sink = open(r, "1m")
			routes[mode+way] = r
		}
	}
	require.NoError(t, standby.Stop(t.Context()))
	batch := sinkenv.Bulk("s", 10, 1)

	// A cancelled wait is a success to the server, and leaves the rows visible.
	ctx, stopCancelling := context.WithCancel(t.Context())
	defer stopCancelling()
	cancelled := make(chan struct{})
	go func() {
		defer close(cancelled)
		for backoff.Sleep(ctx, 20*time.Millisecond) {
			_, _ = admin.DB.Exec(`SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'`)
		}
	}()
	for name, r := range routes {
		for range 3 {
			storesNothing(t, r.sink, batch, name)
		}
		require.Len(t, admin.Read(t, r.table), len(batch), "%s: a retry adds no rows", name)
	}
	stopCancelling()
	<-cancelled

	// Another relay finds the rows there, and waits until its timeout.
	for name, r := range routes {
		if r.mode != "append" {
			storesNothing(t, open(r, "300ms"), batch, name)
		}
	}

	require.NoError(t, standby.Start(t.Context()))
	for name, r := range routes {
		require.Equal(t, make([]error, len(batch)), r.sink.Write(t.Context(), batch), name)
	}
	require.NoError(t, primary.Crash(t.Context()))
	require.NoError(t, standby.Promote(t.Context()))
	for name, r := range routes {
		assert.GreaterOrEqual(t, len(database(t, standby.URL(), "false").Read(t, r.table)), len(batch), name)
	}
}

func TestUnloggedTable(t *testing.T) {
	t.Parallel()
	d := database(t, testenv.Database(t), "false")
	name := newTable(t, d, "insert_ignore")
	exec(t, d, "ALTER TABLE "+name+" SET UNLOGGED; CREATE TABLE parent (LIKE "+name+` INCLUDING ALL) PARTITION BY LIST (row_key);
		CREATE UNLOGGED TABLE child PARTITION OF parent DEFAULT`)
	for table, unlogged := range map[string]string{name: name, "parent": "child"} {
		sink, m := d.Open(t, "table="+table), sinkenv.Message("s", "", "1")
		assert.ErrorContains(t, sink.Check(t.Context()), unlogged+" SET LOGGED")
		assert.Contains(t, sinkenv.Write(t, sink, "unavailable", m), "strict=false")
		sinkenv.Write(t, d.Open(t, "strict=false&table="+table), "stored", m)
		exec(t, d, "ALTER TABLE "+unlogged+" SET LOGGED")
		sinkenv.Write(t, sink, "stored", m)
	}
}

func TestDiscardedRowIsNotStored(t *testing.T) {
	t.Parallel()
	url := testenv.Database(t)
	exec(t, database(t, url, "false"), `CREATE FUNCTION discard() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NULL; END $$`)
	for _, copyMode := range []string{"false", "true"} {
		d := database(t, url, copyMode)
		for _, mode := range []string{"insert_ignore", "merge", "append"} {
			name := newTable(t, d, mode)
			exec(t, d, "CREATE TRIGGER t BEFORE INSERT ON "+name+" FOR EACH ROW WHEN (NEW.subject = 'lost') EXECUTE FUNCTION discard()")
			sink, kept, lost := d.Open(t, "table="+name+"&mode="+mode), sinkenv.Message("s", "", "1"), sinkenv.Message("lost", "k", "2")
			assert.Contains(t, sinkenv.Write(t, sink, "failed stored skipped", lost, kept, sinkenv.Message("s", "k", "3")), "trigger")
			assert.Len(t, d.Read(t, name), 1)
			sinkenv.Write(t, d.Open(t, "strict=false&table="+name+"&mode="+mode), "stored", lost)
			if mode != "insert_ignore" { // An earlier row of its key is no proof.
				lost.ID = kept.ID
				sinkenv.Write(t, sink, "failed", lost)
			}
		}
	}
	d := database(t, url, "false")
	name := newTable(t, d, "append")
	sink := d.Open(t, "mode=append&table="+name)
	exec(t, d, "CREATE RULE r AS ON INSERT TO "+name+" WHERE NEW.subject = 'lost' DO INSTEAD NOTHING")
	sinkenv.Write(t, sink, "failed stored", sinkenv.Message("lost", "", "1"), sinkenv.Message("s", "", "2"))

	// Partitioning by a trigger also reports no row, but the row is there.
	exec(t, d, "CREATE TABLE heir () INHERITS ("+name+`);
		CREATE FUNCTION divert() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO heir SELECT NEW.*; RETURN NULL; END $$;
		CREATE TRIGGER t BEFORE INSERT ON `+name+" FOR EACH ROW EXECUTE FUNCTION divert()")
	sinkenv.Write(t, sink, "stored stored", sinkenv.Message("s", "", "3"), sinkenv.Message("s", "", "4"))
	assert.Len(t, d.Read(t, name), 3)
}

func TestRowKeyThatIgnoresCase(t *testing.T) {
	t.Parallel()
	d := database(t, testenv.Database(t), "false")
	exec(t, d, "CREATE EXTENSION citext")
	for _, mode := range []string{"insert_ignore", "merge"} {
		name := newTable(t, d, mode)
		exec(t, d, "ALTER TABLE "+name+" ALTER row_key TYPE citext")
		sink := d.Open(t, "key=payload.k&table="+name+"&mode="+mode)
		lower, upper := sinkenv.Message("s", "", `{"k":"a,\"{"}`), sinkenv.Message("s", "", `{"k":"A,\"{"}`)
		for range 2 {
			assert.Contains(t, sinkenv.Write(t, sink, "stored failed", lower, upper), "collation")
		}
		assert.Equal(t, lower.Payload, d.Read(t, name)[0].Payload)
	}
}

func TestRepeatIsKnownInAJSONBColumn(t *testing.T) {
	t.Parallel()
	d := database(t, testenv.Database(t), "false")
	name, m := newTable(t, d, "insert_ignore"), sinkenv.Message("s", "", `{"b":1.10,"a":"\u00e9"}`)
	exec(t, d, "ALTER TABLE "+name+" ALTER payload TYPE jsonb")
	for _, m.Position = range []string{"S:1", "S:2"} {
		sinkenv.Write(t, d.Open(t, "table="+name), "stored", m)
	}
	assert.Len(t, d.Read(t, name), 1)
}
