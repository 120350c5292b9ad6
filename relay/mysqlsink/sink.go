// Package mysqlsink stores messages as rows of a MySQL or MariaDB table. A
// message is stored once the transaction of its batch has committed.
package mysqlsink

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/committime"
	"github.com/postern-outbox/postern/relay/internal/table"
)

const (
	maxStatementRows  = 1000
	maxStatementBytes = 4 << 20
	// statementSlack covers a statement's own text.
	statementSlack = 4 << 10
)

var (
	errTooLarge  = errors.New("the row is larger than the server's max_allowed_packet")
	errCollision = errors.New("the row collides with that of another row key, in a further unique index or by the collation of row_key")
)

// Sink is a [relay.Sink] for one table.
type Sink struct {
	table          *table.Table
	database, name string
	sql            statements
	db             *sql.DB
	// maxPacket is zero until the server and the table have been inspected.
	maxPacket atomic.Int64
}

// New checks the configuration. It does not connect.
func New(config Config) (*Sink, error) {
	t, err := table.New(table.Settings{Table: config.Table, Mode: config.Mode, Key: config.Key, Create: config.Create, Timeout: config.Timeout})
	if err != nil {
		return nil, err
	}
	s := &Sink{table: t, database: config.Database, name: t.Name[len(t.Name)-1]}
	if len(t.Name) == 2 {
		s.database = t.Name[0]
	}
	if config.Address == "" || s.database == "" {
		return nil, errors.New("a host and a database must be given, as in mysql://user@host/database")
	}
	s.sql = newStatements(quote(s.database)+"."+quote(s.name), t.Mode)

	c := mysql.NewConfig()
	c.Net, c.Addr, c.User, c.DBName, c.TLS = "tcp", config.Address, config.User, s.database, config.TLS
	c.InterpolateParams, c.MaxAllowedPacket, c.Logger = true, 0, &mysql.NopLogger{}
	c.Params = map[string]string{"sql_mode": strictMode, "time_zone": "'+00:00'"}
	err = c.Apply(mysql.Charset("utf8mb4", ""), mysql.BeforeConnect(func(_ context.Context, c *mysql.Config) (err error) {
		c.Passwd, err = config.Password.Reveal()
		return err
	}))
	if err != nil {
		return nil, err
	}
	connector, err := mysql.NewConnector(c)
	if err != nil {
		return nil, err
	}
	s.db = sql.OpenDB(connector)
	s.db.SetMaxIdleConns(16)
	s.db.SetConnMaxLifetime(time.Hour)
	return s, nil
}

// Write implements [relay.Sink].
func (s *Sink) Write(ctx context.Context, batch []relay.Message) []error {
	return s.table.Write(ctx, table.Database{Insert: s.insert, Create: s.create, Classify: classify}, batch)
}

// inspect finds what an INSERT would not complain of: without its unique index
// the table would silently take duplicates.
func (s *Sink) inspect(ctx context.Context) (maxPacket int64, err error) {
	var exists, unique bool
	err = s.db.QueryRowContext(ctx, inspectSQL, s.database, s.name, s.database, s.name).Scan(&maxPacket, &exists, &unique)
	switch {
	case err != nil:
		return 0, err
	case !exists:
		return 0, table.ErrMissing
	case unique && s.table.Mode == table.Append:
		return 0, errors.New("mode append needs a table with no unique index on row_key")
	case !unique && s.table.Mode != table.Append:
		return 0, fmt.Errorf("mode %s needs a unique index on row_key", s.table.Mode)
	}
	s.maxPacket.Store(maxPacket)
	return maxPacket, nil
}

func (s *Sink) insert(ctx context.Context, rows []*table.Row) (err error) {
	maxPacket := s.maxPacket.Load()
	if maxPacket == 0 {
		if maxPacket, err = s.inspect(ctx); err != nil {
			return err
		}
	}
	conn, err := s.db.Conn(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	if err = s.transact(ctx, conn, rows, int(maxPacket)-statementSlack); err == nil {
		return nil
	}
	// A connection that may have become read-only, or may still be in its
	// transaction, is not used again.
	if _, rollback := conn.ExecContext(ctx, "ROLLBACK"); rollback != nil || classify(err) == table.Destination {
		_ = conn.Raw(func(any) error { return driver.ErrBadConn })
		s.maxPacket.Store(0)
	}
	return err
}

// transact spells out BEGIN and COMMIT, because the driver's own commit does not
// heed a context.
func (s *Sink) transact(ctx context.Context, conn *sql.Conn, rows []*table.Row, maxRow int) error {
	if _, err := conn.ExecContext(ctx, "BEGIN"); err != nil {
		return err
	}
	var args []any
	var size int
	for i, r := range rows {
		if rowSize(r) > maxRow {
			return errTooLarge
		}
		size += rowSize(r)
		args = append(args, r.RowKey, r.ID, r.Origin, r.Position, r.Subject, r.Key, r.Headers, r.Time.UTC().Format("2006-01-02 15:04:05.000000"), r.Encoding, r.Payload)
		n := len(args) / len(table.Columns)
		if i < len(rows)-1 && n < maxStatementRows && size+rowSize(rows[i+1]) <= min(maxRow, maxStatementBytes) {
			continue
		}
		if _, err := conn.ExecContext(ctx, s.sql.insert(n), args...); err != nil {
			if serverErr, ok := errors.AsType[*mysql.MySQLError](err); ok && serverErr.Number == overflow && strings.Contains(serverErr.Message, "18446744073709551615") {
				return errCollision
			}
			return err
		}
		args, size = args[:0], 0
	}
	start := time.Now()
	if _, err := conn.ExecContext(ctx, "COMMIT"); err != nil {
		return err
	}
	committime.Record(ctx, len(rows), start)
	return nil
}

// rowSize is a row's size before escaping. When escaping takes a statement past
// the packet limit, the driver prepares it instead.
func rowSize(r *table.Row) int {
	const fixed = 160
	return fixed + len(r.RowKey) + len(r.ID) + len(r.Origin) + len(r.Position) + len(r.Subject) + len(r.Key) + len(r.Headers) + len(r.Payload)
}

func (s *Sink) create(ctx context.Context) error {
	_, err := s.db.ExecContext(ctx, s.sql.create)
	return err
}

func classify(err error) table.Fault {
	if errors.Is(err, errTooLarge) {
		return table.BadRow
	}
	if errors.Is(err, errCollision) {
		return table.RefusedRow
	}
	if errors.Is(err, table.ErrMissing) {
		return table.MissingTable
	}
	if serverErr, ok := errors.AsType[*mysql.MySQLError](err); ok {
		switch serverErr.Number {
		case 1146:
			return table.MissingTable
		case 1020, 1205, 1213: // A changed row, a lock timeout, a deadlock.
			return table.Conflict
		case 1264, 1265, 1292, 1366, 1406, 3140, 3819, 4025: // Bad or long data, or a CHECK.
			return table.BadRow
		case 1048, 1062, 1452, 1526, 1644: // Another constraint, a missing partition or a trigger.
			return table.RefusedRow
		}
	}
	return table.Destination
}

// Check implements [relay.Sink]. Preparing the insert proves the columns and the
// privileges.
func (s *Sink) Check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, s.table.Timeout)
	defer cancel()
	_, err := s.inspect(ctx)
	if errors.Is(err, table.ErrMissing) && s.table.Create {
		return nil
	}
	if err == nil {
		var statement *sql.Stmt
		if statement, err = s.db.PrepareContext(ctx, s.sql.insert(1)); err == nil {
			return statement.Close()
		}
	}
	return s.table.CheckError(err)
}

// Close implements [relay.Sink].
func (s *Sink) Close() error { return s.db.Close() }
