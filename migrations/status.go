package migrations

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/internal/readiness"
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
}

// Status reads the state of a schema; "" is "postern". It needs SELECT on the
// tables postern_migrations and schema_compatibility.
func Status(ctx context.Context, pool *pgxpool.Pool, schemaName string) (State, error) {
	name, err := schema.Parse(schemaName)
	if err != nil {
		return State{}, err
	}
	state, err := readiness.Read(ctx, pool, name)
	if err != nil {
		return State{}, err
	}
	return State{Version: state.Version, Latest: latest, Unlogged: state.Unlogged}, nil
}

// Ready returns nil if this version of Postern can use the schema. Otherwise it
// returns [ErrNotMigrated], [ErrTooNew], that row security hides rows from the
// role, or why it could not tell. It costs three small queries and needs the same
// grants as [Status].
func Ready(ctx context.Context, pool *pgxpool.Pool, schemaName string) error {
	name, err := schema.Parse(schemaName)
	if err != nil {
		return err
	}
	return readiness.Check(ctx, pool, name, readiness.Scope{})
}
