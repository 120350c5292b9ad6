package migrations

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/internal/schema"
)

// State is where an installation stands.
type State struct {
	// Version is the last migration applied, or 0 if Postern is not installed.
	Version int
	// Latest is the last migration that this version of Postern knows.
	Latest int
	// Unlogged tells whether a crash of PostgreSQL loses the waiting messages.
	Unlogged bool

	// minVersion is the migration that a program must know to use the schema.
	minVersion int
}

// Status reads the state of a schema; "" is "postern". It needs SELECT on the
// tables postern_migrations and schema_compatibility.
func Status(ctx context.Context, pool *pgxpool.Pool, schemaName string) (State, error) {
	name, err := schema.Parse(schemaName)
	if err != nil {
		return State{}, err
	}
	return readState(ctx, pool, name)
}

// Ready returns nil if this version of Postern can use the schema, and
// otherwise [ErrNotMigrated], [ErrTooNew], or why it could not tell. It costs
// two small queries and needs the same grants as [Status].
func Ready(ctx context.Context, pool *pgxpool.Pool, schemaName string) error {
	name, err := schema.Parse(schemaName)
	if err != nil {
		return err
	}
	state, err := readState(ctx, pool, name)
	if err != nil {
		return err
	}
	return state.usable(name)
}

func (s State) usable(name schema.Name) error {
	switch {
	case s.Version == 0:
		return fmt.Errorf("schema %q is not installed in this database: %w", name, ErrNotMigrated)
	case s.Version < s.Latest:
		return fmt.Errorf("schema %q is at version %d, and this Postern needs %d: %w", name, s.Version, s.Latest, ErrNotMigrated)
	case s.minVersion > s.Latest:
		return fmt.Errorf("schema %q needs a Postern that knows version %d, and this one knows %d: %w", name, s.minVersion, s.Latest, ErrTooNew)
	default:
		return nil
	}
}

type querier interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

func readState(ctx context.Context, db querier, name schema.Name) (State, error) {
	state := State{Latest: latest}
	var installed, unlogged bool
	err := db.QueryRow(ctx, installedSQL, pgx.QueryExecModeExec, name.String()).Scan(&installed, &unlogged)
	if err == nil && installed {
		state.Unlogged = unlogged
		err = db.QueryRow(ctx, name.Render(versionSQL), pgx.QueryExecModeExec).Scan(&state.Version, &state.minVersion)
	}
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && pgErr.Code == pgerrcode.InsufficientPrivilege {
		err = fmt.Errorf("%w; this role needs USAGE on schema %q, and SELECT on its tables postern_migrations and schema_compatibility", err, name)
	}
	if err != nil {
		return State{}, fmt.Errorf("read the schema's version: %w", err)
	}
	return state, nil
}
