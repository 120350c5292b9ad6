package migrations

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/postern-outbox/postern/internal/schema"
)

// Autovacuum holds vacuum settings for the busy tables. A zero field keeps what
// the migrations install.
type Autovacuum struct {
	// DeadTuples is how many deleted or updated messages make a vacuum due.
	DeadTuples int
	// InsertedTuples is how many new messages make a vacuum due.
	InsertedTuples int
	// CostDelay is how long vacuum rests each time it has spent CostLimit, at
	// most 100 ms. nil leaves it to the server; a pointer to 0 never rests.
	CostDelay *time.Duration
	// CostLimit is the work that vacuum does between rests, at most 10,000.
	CostLimit int
}

// AutovacuumSQL returns the ALTER TABLE statements that give a schema these
// settings, TOAST tables included. They block neither publishers nor subscribers.
func AutovacuumSQL(schemaName string, settings Autovacuum) (string, error) {
	name, err := schema.Parse(schemaName)
	if err != nil {
		return "", err
	}
	c := expectedCatalog(false)
	if err := settings.apply(c); err != nil {
		return "", err
	}
	var tables []string
	options := map[string][]string{}
	for _, o := range c.sorted() {
		if o.kind != kindAutovacuum {
			continue
		}
		if options[o.table] == nil {
			tables = append(tables, o.table)
		}
		options[o.table] = append(options[o.table], o.name+" = "+c[o])
	}
	var b strings.Builder
	for _, table := range tables {
		fmt.Fprintf(&b, "ALTER TABLE %s.%s SET (\n    %s\n);\n", name.Ident(), table, strings.Join(options[table], ",\n    "))
	}
	return b.String(), nil
}

// apply writes the settings into c. Costs go to each table and TOAST table that has a threshold.
func (a Autovacuum) apply(c catalog) error {
	if err := a.validate(); err != nil {
		return err
	}
	for _, o := range c.sorted() {
		toast, found := strings.CutSuffix(o.name, "autovacuum_vacuum_threshold")
		if !found || o.kind != kindAutovacuum {
			continue
		}
		set := func(option, value string) {
			c[object{table: o.table, kind: kindAutovacuum, name: toast + "autovacuum_vacuum_" + option}] = value
		}
		if a.DeadTuples > 0 && o.table == "messages" {
			set("threshold", strconv.Itoa(a.DeadTuples))
		}
		if a.InsertedTuples > 0 && o.table == "messages" {
			set("insert_threshold", strconv.Itoa(a.InsertedTuples))
		}
		if a.CostDelay != nil {
			set("cost_delay", strconv.FormatFloat(float64(*a.CostDelay)/float64(time.Millisecond), 'f', -1, 64))
		}
		if a.CostLimit > 0 {
			set("cost_limit", strconv.Itoa(a.CostLimit))
		}
	}
	return nil
}

func (a Autovacuum) validate() error {
	switch {
	case a.DeadTuples < 0 || a.DeadTuples > math.MaxInt32:
		return fmt.Errorf("Autovacuum.DeadTuples is %d; it must be between 0 and %d", a.DeadTuples, math.MaxInt32)
	case a.InsertedTuples < 0 || a.InsertedTuples > math.MaxInt32:
		return fmt.Errorf("Autovacuum.InsertedTuples is %d; it must be between 0 and %d", a.InsertedTuples, math.MaxInt32)
	case a.CostDelay != nil && (*a.CostDelay < 0 || *a.CostDelay > 100*time.Millisecond):
		return fmt.Errorf("Autovacuum.CostDelay is %s; it must be between 0 and 100ms", *a.CostDelay)
	case a.CostLimit < 0 || a.CostLimit > 10000:
		return fmt.Errorf("Autovacuum.CostLimit is %d; it must be between 0 and 10000", a.CostLimit)
	default:
		return nil
	}
}
