// Package pgsink stores messages as rows of a PostgreSQL table. A message is
// stored once the transaction of its batch has committed.
package pgsink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/committime"
	"github.com/postern-outbox/postern/relay/internal/table"
)

// Sink is a [relay.Sink] for one table.
type Sink struct {
	table *table.Table
	sql   statements
	db    table.Database
	pool  *pgxpool.Pool
}

// New checks the configuration. It does not connect.
func New(config Config) (*Sink, error) {
	t, err := table.New(table.Settings{
		Table: config.Table, Mode: config.Mode, Key: config.Key, Create: config.Create, Timeout: config.Timeout,
	})
	if err != nil {
		return nil, err
	}
	pool, err := newPool(config)
	if err != nil {
		return nil, err
	}
	s := &Sink{table: t, sql: newStatements(t), pool: pool}
	s.db = table.Database{Insert: s.insert, Create: s.create, Classify: s.classify}
	if config.Copy {
		s.db.Insert = s.insertByCopy
	}
	return s, nil
}

func newPool(config Config) (*pgxpool.Pool, error) {
	pool, err := pgxpool.ParseConfig(config.Database)
	if err != nil {
		// The driver quotes the connection string before its reason.
		reason := err.Error()
		if i := strings.LastIndex(reason, "`: "); i >= 0 {
			reason = reason[i+3:]
		}
		return nil, fmt.Errorf("bad PostgreSQL connection settings: %s", reason)
	}
	conn := pool.ConnConfig
	// Unnamed statements work behind any pooler, and keep the binary format.
	conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, 10*time.Second)
	conn.RuntimeParams["application_name"] = cmp.Or(conn.RuntimeParams["application_name"], "postern sink")
	conn.RuntimeParams["client_encoding"] = "UTF8"
	if conn.ValidateConnect == nil {
		conn.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
	}
	if !config.Password.IsZero() {
		pool.BeforeConnect = func(_ context.Context, conn *pgx.ConnConfig) (err error) {
			conn.Password, err = config.Password.Reveal()
			return err
		}
	}
	return pgxpool.NewWithConfig(context.Background(), pool)
}

// Write implements [relay.Sink].
func (s *Sink) Write(ctx context.Context, batch []relay.Message) []error {
	return s.table.Write(ctx, s.db, batch)
}

func (s *Sink) insert(ctx context.Context, rows []*table.Row) error {
	return s.withRows(ctx, s.sql.insert, rows)
}

// withRows runs a statement on fromArrays in one round trip: a batch is one implicit transaction.
func (s *Sink) withRows(ctx context.Context, statement string, rows []*table.Row) error {
	var batch pgconn.Batch
	batch.ExecParams(durableSQL, nil, nil, nil, nil)
	batch.ExecParams(statement, arrays(rows), nil, binaryFormat, nil)
	return s.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		return conn.Conn().PgConn().ExecBatch(ctx, &batch).Close()
	})
}

func (s *Sink) insertByCopy(ctx context.Context, rows []*table.Row) error {
	begin := pgx.TxOptions{BeginQuery: "BEGIN; " + durableSQL + "; " + stagingSQL}
	var commitStart time.Time
	err := pgx.BeginTxFunc(ctx, s.pool, begin, func(tx pgx.Tx) error {
		source := pgx.CopyFromSlice(len(rows), func(n int) ([]any, error) {
			r := rows[n]
			return []any{r.RowKey, r.ID, r.Origin, r.Position, r.Subject, r.Key, r.Headers, r.Time, r.Encoding, r.Payload, n}, nil
		})
		_, err := tx.CopyFrom(ctx, pgx.Identifier{"pg_temp", "postern_staging"}, slices.Concat(table.Columns, []string{"n"}), source)
		if err == nil {
			_, err = tx.Exec(ctx, s.sql.insertStaged)
		}
		commitStart = time.Now()
		return err
	})
	if err == nil {
		committime.Record(ctx, len(rows), commitStart)
	}
	return err
}

func (s *Sink) create(ctx context.Context) error {
	_, err := s.pool.Exec(ctx, s.sql.create)
	// IF NOT EXISTS still fails when another session creates the table meanwhile.
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && slices.Contains([]string{"23505", "42P07", "42710"}, pgErr.Code) {
		return nil
	}
	return err
}

func (s *Sink) classify(err error) table.Fault {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	if _, connecting := errors.AsType[*pgconn.ConnectError](err); !ok || connecting {
		return table.Destination
	}
	class := func(prefix string) bool { return strings.HasPrefix(pgErr.Code, prefix) }
	switch {
	case class("42P01"): // undefined_table
		return table.MissingTable
	case class("40"): // Deadlock or serialization failure.
		return table.Conflict
	case class("25006"): // A switchover left the pool on a read-only server.
		s.pool.Reset()
		return table.Destination
	case class("23502") && !slices.Contains(table.Columns, pgErr.ColumnName): // NOT NULL on a column that no message fills.
		return table.Destination
	case class("2200H"): // seq has run out.
		return table.Destination
	case class("22"), class("23514") && pgErr.ConstraintName != "": // Bad data or a CHECK.
		return table.BadRow
	case class("54001"), class("54") && (pgErr.ConstraintName != "" || strings.HasPrefix(pgErr.Routine, "index_form_tuple")):
		return table.BadRow // JSON nested too deeply, or a value too long for an index.
	// Another constraint, a missing partition, a trigger, or a limit that may be the
	// whole server's, such as the stop ahead of a transaction id wraparound.
	case class("23"), class("P0"), class("54"):
		return table.RefusedRow
	}
	return table.Destination
}

// Check implements [relay.Sink]. Planning the insert proves the columns, the
// unique index and the privileges.
func (s *Sink) Check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, s.table.Timeout)
	defer cancel()
	var schema string
	if len(s.table.Name) == 2 {
		schema = s.table.Name[0]
	}
	var exists, mayCreate bool
	err := s.pool.QueryRow(ctx, existsSQL, pgx.Identifier(s.table.Name).Sanitize(), schema).Scan(&exists, &mayCreate)
	switch {
	case err != nil:
	case exists:
		err = s.withRows(ctx, "EXPLAIN "+s.sql.insert, nil)
	case !s.table.Create:
		err = table.ErrMissing
	case !mayCreate:
		err = errors.New("it cannot be created: its schema is missing, or the role lacks CREATE on it")
	}
	return s.table.CheckError(err)
}

// Close implements [relay.Sink].
func (s *Sink) Close() error {
	s.pool.Close()
	return nil
}
