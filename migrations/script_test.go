package migrations_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/migrations"
)

func (s site) runScript(sql string) error {
	_, err := s.pool.Exec(s.t.Context(), sql)
	return err
}

func TestScriptsMatchUpAndDown(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	up, err := migrations.UpSQL(migrations.Config{Schema: s.name, LockTimeout: 1234 * time.Millisecond}, 0)
	require.NoError(t, err)
	require.Equal(t, strings.Count(up, "\nSET LOCAL lock_timeout")+1, strings.Count(up, "lock_timeout = '1234ms'"))
	require.NoError(t, s.runScript(strings.ReplaceAll(up, "\n", "\r\n")))
	s.requireCurrent()
	require.Equal(t, migrations.Latest, s.up(migrations.Config{}).From)

	s.exec(publishOne)
	down, err := migrations.DownSQL(migrations.DownConfig{Schema: s.name})
	require.NoError(t, err)
	require.ErrorContains(t, s.runScript(down), "would drop messages")
	down, err = migrations.DownSQL(migrations.DownConfig{Schema: s.name, Force: true})
	require.NoError(t, err)
	require.NoError(t, s.runScript(down))
	require.Zero(t, s.objects())
}

func TestDownScriptSeesThePublisherThatItWaitedFor(t *testing.T) {
	t.Parallel()
	s := installedSite(t)
	publisher, pid := s.hold(publishOne)
	down, err := migrations.DownSQL(migrations.DownConfig{Schema: s.name, LockTimeout: time.Minute})
	require.NoError(t, err)

	done := make(chan error, 1)
	go func() { done <- s.runScript("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;\n" + down) }()
	s.awaitWaiter(pid)
	require.NoError(t, publisher.Commit(t.Context()))
	require.ErrorContains(t, <-done, "would drop messages")
}

func TestUpgradeFromEveryVersion(t *testing.T) {
	t.Parallel()
	for version := 1; version < migrations.Latest; version++ {
		for _, byScript := range []bool{false, true} {
			s := newSite(t)
			cfg := migrations.Config{Schema: s.name}
			all, err := migrations.UpSQL(cfg, 0)
			require.NoError(t, err)
			record := fmt.Sprintf("VALUES (%d, false);", version)
			first, _, found := strings.Cut(all, record)
			require.True(t, found)
			require.NoError(t, s.runScript(first+record))
			require.ErrorIs(t, migrations.Ready(t.Context(), s.pool, s.name), migrations.ErrNotMigrated)

			if byScript {
				rest, err := migrations.UpSQL(cfg, version)
				require.NoError(t, err)
				require.NoError(t, s.runScript(rest))
			} else {
				require.Equal(t, migrations.Result{From: version, To: migrations.Latest}, s.up(cfg))
			}
			s.requireCurrent()
		}
	}
}
