package pgsink

import (
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/relay/internal/table"
)

// The payload is json, because jsonb would rewrite it. seq keeps the order of
// arrival for readers.
const createSQL = `CREATE TABLE IF NOT EXISTS %s (
	seq        bigint GENERATED ALWAYS AS IDENTITY,
	row_key    text COLLATE "C" NOT NULL,
	id         text NOT NULL,
	origin     text NOT NULL,
	"position" text,
	subject    text NOT NULL,
	key        text,
	headers    jsonb NOT NULL,
	"time"     timestamptz NOT NULL,
	encoding   text NOT NULL,
	payload    json NOT NULL,
	PRIMARY KEY (%s))`

// The source forgets a message on our word, so the commit must reach the disk
// whatever the server's default. Stronger settings are left alone.
const durableSQL = `SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'`

const insertSQL = `INSERT INTO %s AS stored (row_key, id, origin, "position", subject, key, headers, "time", encoding, payload)
SELECT row_key, id, origin, nullif("position", ''), subject, nullif(key, ''), headers::jsonb, "time", encoding, payload::json
FROM %s %s`

// In a select list, unnest streams. In FROM, each array would be copied first.
const fromArrays = `(SELECT unnest($1::text[]), unnest($2::text[]), unnest($3::text[]), unnest($4::text[]), unnest($5::text[]),
	unnest($6::text[]), unnest($7::text[]), unnest($8::timestamptz[]), unnest($9::text[]), unnest($10::text[]))
	AS batch (row_key, id, origin, "position", subject, key, headers, "time", encoding, payload)`

// Asked for in every transaction, because a pooler may change the session.
const stagingSQL = `CREATE TEMPORARY TABLE IF NOT EXISTS postern_staging (
	row_key text, id text, origin text, "position" text, subject text, key text,
	headers text, "time" timestamptz, encoding text, payload text, n integer
) ON COMMIT DELETE ROWS`

const fromStaging = `pg_temp.postern_staging ORDER BY n`

// A stream may redeliver an old message after a newer one was stored.
const unlessStale = `WHERE excluded."position" IS NULL OR excluded.origin <> stored.origin OR excluded."time" >= stored."time"`

// existsSQL takes the table's quoted name and its schema, or "".
const existsSQL = `SELECT to_regclass($1) IS NOT NULL, EXISTS (
	SELECT FROM pg_namespace WHERE nspname = coalesce(nullif($2::text, ''), current_schema()) AND has_schema_privilege(oid, 'CREATE'))`

type statements struct{ create, insert, insertStaged string }

func newStatements(t *table.Table) statements {
	name := pgx.Identifier(t.Name).Sanitize()
	primaryKey, onConflict := "row_key", "ON CONFLICT (row_key) DO NOTHING"
	switch t.Mode {
	case table.Append:
		primaryKey, onConflict = "seq", ""
	case table.Merge:
		var set []string
		for _, column := range table.Columns[1:] {
			set = append(set, fmt.Sprintf(`"%s" = excluded."%[1]s"`, column))
		}
		onConflict = "ON CONFLICT (row_key) DO UPDATE SET " + strings.Join(set, ", ") + " " + unlessStale
	}
	return statements{
		create:       fmt.Sprintf(createSQL, name, primaryKey),
		insert:       fmt.Sprintf(insertSQL, name, fromArrays, onConflict),
		insertStaged: fmt.Sprintf(insertSQL, name, fromStaging, onConflict),
	}
}
