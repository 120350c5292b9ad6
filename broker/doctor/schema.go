package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/postern-outbox/postern/internal/readiness"
	"github.com/postern-outbox/postern/migrations"
)

const maxListed = 10

func (e *exam) checkSchema(ctx context.Context) error {
	differences, err := migrations.Check(ctx, e.pool, migrations.CheckConfig{Schema: e.Schema, Autovacuum: &migrations.Autovacuum{}})
	if errors.Is(err, readiness.ErrHidden) {
		e.unreadable = true
		e.report(Problem, "schema", "", fmt.Sprintf("Could not read the outbox: %v.", err), "Change the policies, or connect as a role that they do not bind.")
		return nil
	}
	if errors.Is(err, migrations.ErrNotMigrated) || errors.Is(err, migrations.ErrTooNew) {
		fix := "Check that the URL and the schema are the right ones, then: " + e.command("migrate up", "")
		if errors.Is(err, migrations.ErrTooNew) {
			fix = "Install the version of Postern that migrated the schema."
		}
		e.unreadable = true
		e.report(Problem, "schema", "", fmt.Sprintf("The %v.", err), fix)
		return nil
	}
	if err != nil {
		return err
	}

	var drift, vacuum []string
	for _, d := range differences {
		switch {
		case d.Kind != "autovacuum":
			drift = append(drift, d.String())
		case d.Got == "" || strings.HasSuffix(d.Name, "scale_factor"): // other thresholds and costs are the operator's to tune
			vacuum = append(vacuum, d.String())
		}
	}
	if len(drift) > 0 {
		e.report(Problem, "schema", "", "The schema differs from what Postern installs:"+list(drift),
			"Undo the changes. This prints the expected definitions: "+e.command("migrate sql", ""))
	}
	if len(vacuum) > 0 {
		fix, err := migrations.AutovacuumSQL(e.Schema, migrations.Autovacuum{})
		if err != nil {
			return err
		}
		e.report(Warning, "autovacuum", "", "Without constant thresholds, vacuum comes later the longer a queue is:"+list(vacuum), strings.TrimSpace(fix))
	}

	disabled, err := e.db.TablesWithoutAutovacuum(ctx)
	if err != nil {
		return err
	}
	for _, table := range disabled {
		e.report(Problem, "autovacuum", "", fmt.Sprintf("Autovacuum is disabled on table %s, so it grows without end.", table),
			fmt.Sprintf("ALTER TABLE %s RESET (autovacuum_enabled);", e.table(table)))
	}

	state, err := migrations.Status(ctx, e.pool, e.Schema)
	if state.Unlogged {
		e.report(Warning, "durability", "", "The tables are unlogged: a crash of PostgreSQL loses every waiting message, and standbys hold none.",
			"If these messages must not be lost, install another schema without --unlogged and move to it.")
	}
	return err
}

// list puts each item on a line of its own.
func list(items []string) string {
	if len(items) > maxListed {
		items = append(items[:maxListed:maxListed], fmt.Sprintf("and %d more", len(items)-maxListed))
	}
	return "\n- " + strings.Join(items, "\n- ")
}
