package migrations

import "fmt"

// How many pages the search for rows ahead of the sequence may read, as SQL.
const (
	// pagesUnderLock is for after a step, whose lock on messages holds up publishers.
	pagesUnderLock = "4096"
	allPages       = "NULL"
)

// mendSequenceSQL mends the sequence if it is behind the rows, or regardless. Only
// the mending takes locks and needs the schema's owner.
func mendSequenceSQL(regardless bool, pages string) string {
	condition := "@schema@._sequence_behind(NULL, " + pages + ")"
	if regardless {
		condition = "true"
	}
	return fmt.Sprintf(`DO $postern$ BEGIN
    IF %s THEN
        PERFORM @schema@._mend_sequence();
    END IF;
END $postern$;
`, condition)
}

// mend repairs a schema that needs no step.
func (m *migrator) mend() error {
	if err := m.state.CheckVersion(m.name); err != nil {
		return err
	}
	if m.state.Renamed {
		if m.state.Version > latest {
			return fmt.Errorf("schema %q was renamed, and only a Postern that knows version %d has its functions: %w", m.name, m.state.Version, ErrTooNew)
		}
		if err := m.exec(functionsSQL()); err != nil {
			return err
		}
	}
	return m.exec(mendSequenceSQL(m.state.Disordered, allPages))
}
