package pgsink

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/relay/internal/table"
)

// withTree names the table $1, and in tree its partitions and children too.
const withTree = `WITH RECURSIVE tree (oid) AS (
	SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
`

// inspectSQL takes the table and the sink's columns. It returns no row if the
// table is missing, and else an unlogged part of it and what the role may read.
const inspectSQL = withTree + `SELECT
	coalesce((SELECT min(oid::regclass::text) FROM tree JOIN pg_class USING (oid) WHERE relkind = 'r' AND relpersistence <> 'p'), ''),
	coalesce(bool_or(readable) FILTER (WHERE attname = 'row_key'), false), coalesce(bool_and(readable), false)
FROM (SELECT attname, has_column_privilege(attrelid, attnum, 'SELECT') AS readable
	FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = ANY ($2::text[])) AS columns
HAVING to_regclass($1) IS NOT NULL`

// obstacleSQL takes the same, and whether the insert reads the table. It words
// something that fails every row, although the insert can be planned.
const obstacleSQL = withTree + `
SELECT format('column %I is NOT NULL, and no message fills it: give it a default', attname)
FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
WHERE attrelid = to_regclass($1) AND attnum > 0 AND attname <> ALL ($2::text[])
	AND attnotnull AND NOT atthasdef AND attidentity = '' AND typdefault IS NULL
	AND NOT EXISTS (SELECT FROM pg_trigger JOIN tree ON tgrelid = tree.oid WHERE tgtype & 7 = 7) -- BEFORE INSERT, for each row
	AND NOT EXISTS (SELECT FROM pg_rewrite WHERE ev_class = attrelid)
UNION ALL
SELECT format('column %I takes its default from sequence %s: grant USAGE on that', attname, refobjid::regclass)
FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
	JOIN pg_depend ON (classid, objid, refclassid) = ('pg_attrdef'::regclass, pg_attrdef.oid, 'pg_class'::regclass)
	JOIN pg_class ON pg_class.oid = refobjid
WHERE adrelid = to_regclass($1) AND attname <> ALL ($2::text[])
	AND CASE WHEN relkind = 'S' THEN NOT has_sequence_privilege(refobjid, 'USAGE, UPDATE') END
UNION ALL
SELECT format('row security is on, and no policy allows this role any %s: create one', command)
FROM (VALUES ('a', 'INSERT', true), ('r', 'SELECT', $3)) AS needs (letter, command, needed)
WHERE needed AND row_security_active(to_regclass($1)) AND NOT EXISTS (
	SELECT FROM pg_policy, unnest(polroles) AS role
	WHERE polrelid = to_regclass($1) AND polpermissive AND polcmd::text IN ('*', letter)
		AND CASE WHEN role = 0 THEN true ELSE pg_has_role(role, 'USAGE') END)
LIMIT 1`

// mayCreateSQL takes the table's schema, or "".
const mayCreateSQL = `SELECT EXISTS (
	SELECT FROM pg_namespace WHERE nspname = coalesce(nullif($1::text, ''), current_schema()) AND has_schema_privilege(oid, 'CREATE'))`

func (s *Sink) inspect(ctx context.Context) (table.Access, error) {
	var unlogged string
	var readsKeys, readsRows bool
	err := s.pool.QueryRow(ctx, inspectSQL, s.sql.name, table.Columns).Scan(&unlogged, &readsKeys, &readsRows)
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return 0, table.ErrMissing
	case err != nil:
		return 0, err
	case unlogged != "" && !s.table.Lenient:
		return 0, fmt.Errorf("a crash would empty it: run ALTER TABLE %s SET LOGGED, %s", unlogged, table.LenientHint)
	case readsRows:
		return table.ReadRows, nil
	case readsKeys:
		return table.ReadKeys, nil
	}
	return table.ReadNothing, nil
}

// diagnose plans the insert, which proves the columns, the unique index and the
// privileges on the table.
func (s *Sink) diagnose(ctx context.Context) error {
	return s.rehearse(ctx, func(tx *transaction) error {
		_, err := tx.pg().ExecParams(ctx, "EXPLAIN "+s.sql.insert, arrays(nil), nil, binaryFormat, nil).Close()
		if err != nil {
			return err
		}
		var obstacle string
		err = tx.conn.QueryRow(ctx, obstacleSQL, s.sql.name, table.Columns, s.table.Mode != table.Append).Scan(&obstacle)
		if err == nil {
			return errors.New(obstacle)
		} else if errors.Is(err, pgx.ErrNoRows) {
			return nil
		}
		return err
	})
}

// diagnoseCreate is diagnose for a table that the first write would create.
func (s *Sink) diagnoseCreate(ctx context.Context) error {
	var schema string
	if len(s.table.Name) == 2 {
		schema = s.table.Name[0]
	}
	return s.rehearse(ctx, func(tx *transaction) error {
		var mayCreate bool
		if err := tx.conn.QueryRow(ctx, mayCreateSQL, schema).Scan(&mayCreate); err != nil || mayCreate {
			return err
		}
		return errors.New("it cannot be created: its schema is missing, or the role lacks CREATE on it")
	})
}

// rehearse tries what a write needs apart from its table, and then step, in a
// transaction that it rolls back.
func (s *Sink) rehearse(ctx context.Context, step func(*transaction) error) error {
	tx, err := s.newTransaction(ctx)
	if err != nil {
		return err
	}
	defer tx.Close(ctx, nil)
	if s.copy {
		err = tx.startStaged(ctx)
	} else {
		_, err = tx.start(ctx, "", nil)
	}
	if err != nil {
		return err
	}
	var readOnly bool
	if err := tx.conn.QueryRow(ctx, `SELECT current_setting('transaction_read_only')::boolean`).Scan(&readOnly); err != nil {
		return err
	} else if readOnly {
		return errors.New("the session is read-only: connect to the primary, with default_transaction_read_only off")
	}
	if tx.standbys {
		if _, err := tx.conn.Exec(ctx, "EXPLAIN "+writeLogSQL); err != nil {
			return fmt.Errorf("to wait for a synchronous standby, the role needs EXECUTE on pg_logical_emit_message: %w", err)
		}
	}
	return step(tx)
}
