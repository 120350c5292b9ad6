package migrations

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/internal/schema"
)

// Latest is the last migration's number.
var Latest = latest

// RenderManifest describes a durable and an unlogged installation in the format of manifest.tsv.
func RenderManifest(ctx context.Context, pool *pgxpool.Pool, durable, unlogged string) (string, error) {
	var catalogs []catalog
	for _, schemaName := range []string{durable, unlogged} {
		name, err := schema.Parse(schemaName)
		if err != nil {
			return "", err
		}
		c, err := readCatalog(ctx, pool, name)
		if err != nil {
			return "", err
		}
		catalogs = append(catalogs, c)
	}
	var b strings.Builder
	for _, o := range catalogs[0].sorted() {
		definition := catalogs[0][o]
		if definition == "logged" && catalogs[1][o] == "unlogged" {
			definition = asInstalled
		}
		fmt.Fprintf(&b, "%s\t%s\t%s\t%s\n", o.kind, o.table, o.name, definition)
	}
	return b.String(), nil
}
