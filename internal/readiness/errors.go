package readiness

import (
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/postern-outbox/postern/internal/schema"
)

// Each of these is the fix, and the error that wraps it gives the cause.
var (
	ErrNotMigrated = errors.New("run postern migrate up")
	ErrTooNew      = errors.New("upgrade Postern")
	ErrHidden      = errors.New("disable row security on Postern's tables, or give the role a policy with USING (true) on each")
	errEncoding    = errors.New("use a UTF8 database")
)

// hiddenRows is the SQLSTATE of _refuse_hidden_rows.
const hiddenRows = "PO003"

// NeedsOperator reports whether err is about the state of the database, so that trying again is no use.
func NeedsOperator(err error) bool {
	return errors.Is(err, ErrNotMigrated) || errors.Is(err, ErrTooNew) || errors.Is(err, ErrHidden) || errors.Is(err, errEncoding)
}

// Explain adds the cause and the fix to an error from one of Postern's
// statements, if it shows that the schema is not ready.
func Explain(name schema.Name, err error) error {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	if !ok {
		return err
	}
	switch pgErr.Code {
	case pgerrcode.InvalidSchemaName, pgerrcode.UndefinedTable, pgerrcode.UndefinedFunction, pgerrcode.UndefinedObject:
		return fmt.Errorf("%w: %w", ErrNotMigrated, err)
	case pgerrcode.UntranslatableCharacter:
		return fmt.Errorf("the database's encoding cannot hold the queue's name, or holds text that UTF-8 cannot (%w): %w", err, errEncoding)
	case hiddenRows:
		return fmt.Errorf("%s: %w", pgErr.Message, ErrHidden)
	case pgerrcode.ObjectNotInPrerequisiteState:
		if strings.Contains(pgErr.Message, "message_order") {
			return sequenceBehind(name)
		}
	case pgerrcode.UniqueViolation:
		if pgErr.ConstraintName == "messages_pkey" || pgErr.ConstraintName == "dead_letters_pkey" {
			return sequenceBehind(name)
		}
	}
	return err
}

func sequenceBehind(name schema.Name) error {
	return fmt.Errorf("sequence message_order of schema %q is behind the stored messages, as after a move that copied the rows alone: %w", name, ErrNotMigrated)
}

// SQLState works for pgx and lib/pq alike, and is empty for other errors.
func SQLState(err error) string {
	var coded interface{ SQLState() string }
	if errors.As(err, &coded) {
		return coded.SQLState()
	}
	return ""
}
