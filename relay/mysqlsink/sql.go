package mysqlsink

import (
	"fmt"
	"strings"

	"github.com/postern-outbox/postern/relay/internal/table"
)

// row_key is binary, because collations equate keys that differ in case or in
// trailing spaces. The payload is text, because MySQL's JSON would rewrite it.
const createSQL = `CREATE TABLE IF NOT EXISTS %s (
	seq      BIGINT UNSIGNED NOT NULL AUTO_INCREMENT PRIMARY KEY,
	row_key  VARBINARY(2048) NOT NULL %s,
	id       TEXT NOT NULL,
	origin   TEXT NOT NULL,
	position TEXT,
	subject  TEXT NOT NULL,
	` + "`key`" + ` TEXT,
	headers  JSON NOT NULL,
	time     DATETIME(6) NOT NULL,
	encoding VARCHAR(6) NOT NULL,
	payload  LONGTEXT NOT NULL
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARACTER SET utf8mb4 COLLATE utf8mb4_bin`

// Without strict mode the server would cut a long value and report success.
const strictMode = `CONCAT(@@sql_mode, ',STRICT_ALL_TABLES')`

const rowSQL = `(?, ?, ?, NULLIF(?, ''), ?, NULLIF(?, ''), ?, ?, ?, ?)`

// A stream may redeliver an old message after a newer one was stored.
const stale = "VALUES(position) IS NOT NULL AND VALUES(origin) = origin AND VALUES(time) < time"

// ON DUPLICATE KEY fires for any unique index, and by the column's collation, so
// the row that it meets may be another message's. SQL has no assertion: this
// assignment changes nothing if the row keys are the same, and overflows if not.
const sameRowKey = "row_key = IF(18446744073709551615 + (NOT (CAST(row_key AS BINARY) <=> CAST(VALUES(row_key) AS BINARY))), row_key, NULL)"

const (
	keyColumn  = "row_key"
	rowColumns = "row_key, COALESCE(id, ''), COALESCE(origin, ''), COALESCE(position, ''), COALESCE(subject, ''), " +
		"COALESCE(`key`, ''), COALESCE(headers, ''), COALESCE(encoding, ''), COALESCE(payload, ''), " +
		"COALESCE(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', time), 0)"
)

// semiSyncSQL counts the commits that wait for a semi-synchronous replica, and
// those that have stopped waiting. MySQL has two spellings.
const semiSyncSQL = `SHOW GLOBAL STATUS WHERE Variable_name IN (
	'Rpl_semi_sync_master_wait_sessions', 'Rpl_semi_sync_master_yes_tx', 'Rpl_semi_sync_master_no_tx',
	'Rpl_semi_sync_source_wait_sessions', 'Rpl_semi_sync_source_yes_tx', 'Rpl_semi_sync_source_no_tx')`

type statements struct{ name, create, insertHead, insertTail string }

func (s statements) find(columns string, keys int) string {
	return "SELECT " + columns + " FROM " + s.name + " WHERE row_key IN (?" + strings.Repeat(",?", keys-1) + ")"
}

func (s statements) insert(rows int) string {
	return s.insertHead + rowSQL + strings.Repeat(","+rowSQL, rows-1) + s.insertTail
}

func quote(name string) string { return "`" + strings.ReplaceAll(name, "`", "``") + "`" }

func newStatements(name, mode string) statements {
	// INSERT IGNORE would also ignore bad data.
	unique, onDuplicate := "UNIQUE", " ON DUPLICATE KEY UPDATE "+sameRowKey
	switch mode {
	case table.Append:
		unique, onDuplicate = "", ""
	case table.Merge:
		// Each assignment sees the earlier ones. With time first, a fresh row
		// stays fresh for the rest.
		for _, column := range []string{"time", "id", "origin", "position", "subject", "key", "headers", "encoding", "payload"} {
			onDuplicate += fmt.Sprintf(", %s = IF(%s, %[1]s, VALUES(%[1]s))", quote(column), stale)
		}
	}
	return statements{
		name:       name,
		create:     fmt.Sprintf(createSQL, name, unique),
		insertHead: "INSERT INTO " + name + " (`" + strings.Join(table.Columns, "`, `") + "`) VALUES ",
		insertTail: onDuplicate,
	}
}
