package migrations_test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/migrations"
	"github.com/postern-outbox/postern/test/testenv"
)

const publishOne = "SELECT @.publish('orders', 'x'::text)"

func TestUpAndDownInAnySchema(t *testing.T) {
	t.Parallel()
	for _, name := range []string{testenv.Name(), "Mixed Case", `a"; DROP --'$$ $postern$ \ é@hash@ %d`, "m", "select", strings.Repeat("x", 63)} {
		s := namedSite(t, name)
		require.ErrorIs(t, migrations.Ready(t.Context(), s.pool, name), migrations.ErrNotMigrated)
		require.Equal(t, migrations.Result{From: 0, To: migrations.Latest}, s.up(migrations.Config{}))
		require.Equal(t, migrations.Result{From: migrations.Latest, To: migrations.Latest}, s.up(migrations.Config{}))
		s.requireCurrent()

		result, err := migrations.Down(t.Context(), s.pool, migrations.DownConfig{Schema: name})
		require.NoError(t, err)
		require.Equal(t, migrations.Result{From: migrations.Latest}, result)
		require.Zero(t, s.objects(), "down leaves nothing")
	}
}

func TestDownKeepsMessagesUnlessForced(t *testing.T) {
	t.Parallel()
	for _, fill := range []string{
		publishOne,
		`INSERT INTO @.dead_letters (seq, created_at, died_at, attempts, holds_key, queue, id, error, payload)
		 VALUES (nextval('@.message_order'), now(), now(), 1, false, 'orders', 'a', 'failed', '')`,
	} {
		s := installedSite(t)
		s.exec(fill)
		_, err := migrations.Down(t.Context(), s.pool, migrations.DownConfig{Schema: s.name})
		require.ErrorIs(t, err, migrations.ErrNotEmpty)
		s.requireCurrent()

		_, err = migrations.Down(t.Context(), s.pool, migrations.DownConfig{Schema: s.name, Force: true})
		require.NoError(t, err)
		require.Zero(t, s.objects())
	}
}

// hold runs sql in a transaction that stays open.
func (s site) hold(sql string) (tx pgx.Tx, pid uint32) {
	tx, err := s.pool.Begin(s.t.Context())
	require.NoError(s.t, err)
	s.t.Cleanup(func() { tx.Rollback(context.Background()) })
	_, err = tx.Exec(s.t.Context(), s.sql(sql))
	require.NoError(s.t, err)
	return tx, tx.Conn().PgConn().PID()
}

const blockedBy = " FROM pg_stat_activity WHERE $1::int = ANY (pg_blocking_pids(pid))"

func (s site) awaitWaiter(holder uint32) {
	require.Eventually(s.t, func() bool { return s.count("SELECT count(*)"+blockedBy, holder) > 0 }, time.Minute, 10*time.Millisecond)
}

func TestDownWaitsForAnOpenPublisher(t *testing.T) {
	t.Parallel()
	s := installedSite(t)
	publisher, pid := s.hold(publishOne)

	_, err := migrations.Down(t.Context(), s.pool, migrations.DownConfig{Schema: s.name, Force: true, LockTimeout: 50 * time.Millisecond})
	require.ErrorContains(t, err, "raise the lock timeout")

	done := make(chan error, 1)
	go func() {
		_, err := migrations.Down(t.Context(), s.pool, migrations.DownConfig{Schema: s.name, LockTimeout: time.Minute})
		done <- err
	}()
	s.awaitWaiter(pid)
	require.NoError(t, publisher.Commit(t.Context()))
	require.ErrorIs(t, <-done, migrations.ErrNotEmpty)
	s.requireCurrent()
}

func TestEightMigratorsOneKilledMidway(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.exec("CREATE SCHEMA @")
	// The first migrator stops at this name, with other tables already made.
	blocker, pid := s.hold("CREATE TABLE @.dead_letters ()")
	pool := testenv.Connect(t, testenv.URL(t), func(cfg *pgxpool.Config) {
		cfg.ConnConfig.RuntimeParams["default_transaction_isolation"] = "serializable"
	})

	failures, installs := make(chan error, 8), make(chan struct{}, 8)
	var migrators sync.WaitGroup
	for range 8 {
		migrators.Go(func() {
			if result, err := migrations.Up(t.Context(), pool, migrations.Config{Schema: s.name, LockTimeout: time.Minute}); err != nil {
				failures <- err
			} else if result.From == 0 {
				installs <- struct{}{}
			}
		})
	}
	s.awaitWaiter(pid)
	s.count("SELECT count(pg_terminate_backend(pid))"+blockedBy, pid)
	require.ErrorContains(t, <-failures, "terminating connection")
	require.NoError(t, blocker.Rollback(t.Context()))
	migrators.Wait()

	require.Empty(t, failures)
	require.Len(t, installs, 1)
	s.requireCurrent()
}

func TestOrdinaryRoleInAReadyMadeSchema(t *testing.T) {
	t.Parallel()
	admin, role := testenv.Pool(t), testenv.Name()
	_, err := admin.Exec(t.Context(), "CREATE ROLE "+role+" LOGIN PASSWORD 'secret'")
	require.NoError(t, err)
	t.Cleanup(func() {
		_, err := admin.Exec(context.Background(), "DROP ROLE "+role)
		require.NoError(t, err)
	})
	s := newSite(t)
	pool := testenv.Connect(t, testenv.URL(t), func(cfg *pgxpool.Config) { cfg.ConnConfig.User, cfg.ConnConfig.Password = role, "secret" })

	_, err = migrations.Up(t.Context(), pool, migrations.Config{Schema: s.name})
	require.ErrorContains(t, err, "have an administrator create schema")

	s.exec("CREATE SCHEMA @; GRANT USAGE, CREATE ON SCHEMA @ TO " + role)
	s.exec("CREATE TABLE @.schema_migrations AS SELECT 42 AS version, true AS dirty")
	_, err = migrations.Up(t.Context(), pool, migrations.Config{Schema: s.name})
	require.NoError(t, err)
	s.requireCurrent()

	s.exec("REASSIGN OWNED BY " + role + " TO CURRENT_USER")
	require.ErrorContains(t, migrations.Ready(t.Context(), pool, s.name), "this role needs")
	s.exec("GRANT SELECT ON @.postern_migrations, @.schema_compatibility TO " + role)
	differences, err := migrations.Check(t.Context(), pool, migrations.CheckConfig{Schema: s.name, Autovacuum: &migrations.Autovacuum{}})
	require.NoError(t, err)
	require.Empty(t, differences)

	_, err = migrations.Down(t.Context(), s.pool, migrations.DownConfig{Schema: s.name})
	require.NoError(t, err)
	require.Equal(t, 42, s.count("SELECT version FROM @.schema_migrations"))
}

func TestNameClashChangesNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.exec("CREATE SCHEMA @; CREATE TABLE @.messages (n int)")
	_, err := migrations.Up(t.Context(), s.pool, migrations.Config{Schema: s.name})
	require.ErrorContains(t, err, "choose another schema")
	require.Equal(t, 1, s.objects())
}

func TestSchemaNewerThanTheBinary(t *testing.T) {
	t.Parallel()
	s := installedSite(t)
	s.exec("UPDATE @.postern_migrations SET version = 1000; ALTER TABLE @.messages ADD later int")
	require.NoError(t, migrations.Ready(t.Context(), s.pool, s.name))
	require.Equal(t, migrations.Result{From: 1000, To: 1000}, s.up(migrations.Config{}))
	s.requireCurrent()
	_, err := migrations.Down(t.Context(), s.pool, migrations.DownConfig{Schema: s.name, Force: true})
	require.ErrorIs(t, err, migrations.ErrTooNew)

	s.exec("UPDATE @.schema_compatibility SET min_version = 1000")
	require.ErrorIs(t, migrations.Ready(t.Context(), s.pool, s.name), migrations.ErrTooNew)
	_, err = migrations.Up(t.Context(), s.pool, migrations.Config{Schema: s.name})
	require.ErrorIs(t, err, migrations.ErrTooNew)
}

func TestUnloggedInstallation(t *testing.T) {
	t.Parallel()
	server := testenv.Server(t, pgserver.Config{NoFsync: true})
	pool := testenv.Connect(t, server.URL())
	durable, unlogged := site{t, pool, "durable"}, site{t, pool, "fast"}
	durable.up(migrations.Config{})
	unlogged.up(migrations.Config{Unlogged: true})
	unlogged.up(migrations.Config{})
	_, err := migrations.Up(t.Context(), pool, migrations.Config{Schema: durable.name, Unlogged: true})
	require.ErrorContains(t, err, "only a new installation")
	durable.exec(publishOne)
	unlogged.exec(publishOne)

	require.NoError(t, server.Crash(t.Context()))
	require.NoError(t, server.Start(t.Context()))
	pool.Reset()
	require.Equal(t, 1, durable.count("SELECT count(*) FROM @.messages"))
	require.Zero(t, unlogged.count("SELECT count(*) FROM @.messages"))
	unlogged.requireCurrent()
}

func TestThroughPgBouncerInEveryQueryMode(t *testing.T) {
	t.Parallel()
	server := testenv.Server(t, pgserver.Config{NoFsync: true})
	pooled := testenv.PgBouncer(t, server).URL()
	var migrators sync.WaitGroup
	for _, mode := range []string{"cache_statement", "cache_describe", "describe_exec", "exec", "simple_protocol"} {
		pool := testenv.Connect(t, pooled+"&default_query_exec_mode="+mode)
		migrators.Go(func() {
			_, err := migrations.Up(t.Context(), pool, migrations.Config{})
			assert.NoError(t, err, mode)
			assert.NoError(t, migrations.Ready(t.Context(), pool, ""), mode)
			differences, err := migrations.Check(t.Context(), pool, migrations.CheckConfig{})
			assert.NoError(t, err, mode)
			assert.Empty(t, differences, mode)
		})
	}
	migrators.Wait()
	direct := site{t, testenv.Connect(t, server.URL()), "postern"}
	require.Zero(t, direct.count("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"))
}
