package mysqlsink

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"

	"github.com/postern-outbox/postern/relay/internal/table"
)

// inspectSQL takes a database and a table, twice. It returns no row if the table
// is missing. Else it returns the packet limit, the table's engine if that has no
// transactions, and whether a unique index covers row_key alone.
const inspectSQL = `SELECT @@max_allowed_packet,
	COALESCE((SELECT e.engine FROM information_schema.engines AS e WHERE e.engine = t.engine AND e.transactions = 'NO'), ''),
	(SELECT COUNT(*) > 0 FROM (
		SELECT 1 FROM information_schema.statistics WHERE table_schema = ? AND table_name = ? AND non_unique = 0
		GROUP BY index_name HAVING COUNT(*) = 1 AND MIN(column_name) = 'row_key' AND MIN(sub_part) IS NULL) AS indexes)
FROM information_schema.tables AS t WHERE table_schema = ? AND table_name = ?`

// unfilledSQL takes a database and a table, the sink's columns as one list, and
// the first two again. It names a column that needs a value and gets none.
const unfilledSQL = `SELECT column_name FROM information_schema.columns
WHERE table_schema = ? AND table_name = ? AND NOT FIND_IN_SET(LOWER(column_name), ?)
	AND is_nullable = 'NO' AND column_default IS NULL AND extra = '' AND data_type <> 'enum'
	AND NOT EXISTS (SELECT 1 FROM information_schema.triggers
		WHERE event_object_schema = ? AND event_object_table = ? AND event_manipulation = 'INSERT' AND action_timing = 'BEFORE')
LIMIT 1`

func (s *Sink) inspect(ctx context.Context) (table.Access, error) {
	var maxPacket int64
	var unsafeEngine string
	var unique bool
	err := s.pool.QueryRowContext(ctx, inspectSQL, s.database, s.name, s.database, s.name).Scan(&maxPacket, &unsafeEngine, &unique)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return 0, table.ErrMissing
	case err != nil:
		return 0, err
	case unsafeEngine != "" && !s.table.Lenient:
		return 0, fmt.Errorf("its engine, %s, has no transactions: run ALTER TABLE %s ENGINE=InnoDB, %s", unsafeEngine, s.sql.name, table.LenientHint)
	case unique && s.table.Mode == table.Append:
		return 0, errors.New("mode append needs a table with no unique index on row_key")
	case !unique && s.table.Mode != table.Append:
		// The table would silently take duplicates.
		return 0, fmt.Errorf("mode %s needs a unique index on row_key", s.table.Mode)
	}
	s.maxPacket.Store(maxPacket)
	if err = s.prepare(ctx, s.sql.find(rowColumns, 1)); hasNumber(err, tableDenied, columnDenied) {
		// The modes that look for rows read row_key in their insert too.
		return table.ReadKeys, nil
	}
	return table.ReadRows, err
}

// prepare has the server check a statement's names and privileges.
func (s *Sink) prepare(ctx context.Context, query string) error {
	statement, err := s.pool.PrepareContext(ctx, query)
	if err != nil {
		return err
	}
	return statement.Close()
}

func (s *Sink) diagnose(ctx context.Context) error {
	tx, err := s.begin(ctx)
	if err != nil {
		return err
	}
	tx.Close(ctx, nil)
	return s.prepare(ctx, s.sql.insert(1))
}

// diagnoseCreate is diagnose for a table that the first write would create. The
// server checks the privileges on a table before it looks for it.
func (s *Sink) diagnoseCreate(ctx context.Context) error {
	if err := s.prepare(ctx, s.sql.create); err != nil {
		return fmt.Errorf("it cannot be created: %w", err)
	}
	if err := s.diagnose(ctx); !hasNumber(err, noSuchTable) {
		return err
	}
	return nil
}

func (s *Sink) findUnfilledColumn(ctx context.Context) error {
	var column string
	err := s.pool.QueryRowContext(ctx, unfilledSQL, s.database, s.name, strings.Join(table.Columns, ","), s.database, s.name).Scan(&column)
	if errors.Is(err, sql.ErrNoRows) {
		return nil
	} else if err != nil {
		return err
	}
	return fmt.Errorf("column %s is NOT NULL, and no message fills it: give it a default", quote(column))
}
