package migrations

import (
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"github.com/golang-migrate/migrate/v4"
	"github.com/golang-migrate/migrate/v4/database"
	"github.com/golang-migrate/migrate/v4/source/iofs"
	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/internal/readiness"
)

// migrator is golang-migrate's database driver for one open transaction. The
// stock driver commits a dirty mark, the change and a clean mark separately,
// under a connection's lock: a kill in between needs repair by hand, and a
// pooler strands the lock.
type migrator struct {
	plan
	ctx   context.Context // the driver's methods take none
	tx    pgx.Tx
	state readiness.State
}

func (p plan) render(sql string) string {
	persistence := ""
	if p.unlogged {
		persistence = "UNLOGGED"
	}
	return p.name.Render(strings.ReplaceAll(sql, "@unlogged@", persistence))
}

func (p plan) lockTimeoutSQL() string {
	return fmt.Sprintf("SET LOCAL lock_timeout = '%dms';\n", p.lockTimeout.Milliseconds())
}

var lockTimeoutLine = regexp.MustCompile(`(?m)^SET LOCAL lock_timeout = .*\n`)

// withLockTimeout puts the configured timeout in place of a migration's own.
func (p plan) withLockTimeout(migration string) string {
	return lockTimeoutLine.ReplaceAllLiteralString(migration, p.lockTimeoutSQL())
}

// exec uses the simple protocol, which takes several statements and prepares none.
func (m *migrator) exec(sql string) error {
	return m.tx.Conn().PgConn().Exec(m.ctx, m.render(sql)).Close()
}

func (m *migrator) prepare() error { return m.exec(createSchemaSQL + createVersionTableSQL) }

// adoptPersistence makes later migrations follow the installation's choice.
func (m *migrator) adoptPersistence() error {
	if m.state.Version == 0 {
		return nil
	}
	if m.unlogged && !m.state.Unlogged {
		return fmt.Errorf("schema %q is installed with durable tables, and only a new installation can be unlogged: migrate down first, or choose another schema", m.name)
	}
	m.unlogged = m.state.Unlogged
	return nil
}

// stepTo takes one step at a time, because golang-migrate reads ahead in
// goroutines that a failed step would strand.
func (m *migrator) stepTo(version int) error {
	source, err := iofs.New(files, "sql")
	if err != nil {
		return err
	}
	runner, err := migrate.NewWithInstance("embedded", source, "postgres", m)
	if err != nil {
		return err
	}
	direction := 1
	if version < m.state.Version {
		direction = -1
	}
	for m.state.Version != version {
		if err := runner.Steps(direction); err != nil {
			return err
		}
	}
	return nil
}

func (m *migrator) Run(migration io.Reader) error {
	sql, err := io.ReadAll(migration)
	if err != nil {
		return err
	}
	return m.exec(m.withLockTimeout(string(sql)))
}

// SetVersion skips the dirty mark: it could never be seen, let alone committed.
func (m *migrator) SetVersion(version int, dirty bool) error {
	if dirty {
		return nil
	}
	m.state.Version = max(version, 0)
	return m.exec(fmt.Sprintf(recordVersionSQL, m.state.Version))
}

func (m *migrator) Version() (version int, dirty bool, err error) {
	if m.state.Version == 0 {
		return database.NilVersion, false, nil
	}
	return m.state.Version, false, nil
}

// The transaction holds the lock and belongs to underLock, so these have nothing to do.

func (*migrator) Lock() error   { return nil }
func (*migrator) Unlock() error { return nil }
func (*migrator) Close() error  { return nil }

func (*migrator) Open(string) (database.Driver, error) { return nil, errors.ErrUnsupported }
func (*migrator) Drop() error                          { return errors.ErrUnsupported }
