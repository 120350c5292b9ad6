package doctor_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker/doctor"
	"github.com/postern-outbox/postern/migrations"
	"github.com/postern-outbox/postern/test/testenv"
	"github.com/postern-outbox/postern/test/testqueue"
)

// runFix runs a fix that is SQL, as an operator would.
func runFix(t *testing.T, o *testqueue.Outbox, sql string) {
	t.Helper()
	_, err := o.Pool.Exec(t.Context(), sql)
	require.NoError(t, err, sql)
}

func TestAMissingSchema(t *testing.T) {
	t.Parallel()
	o := testqueue.Open(t, testenv.Pool(t), testenv.Name())
	require.Contains(t, one(t, examine(t, o, doctor.Config{}, "schema"), doctor.Problem, "not installed").Fix, "migrate up")
}

func TestSchemaDrift(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	o.Exec(`DROP INDEX @schema@.messages_due`)
	one(t, examine(t, o, doctor.Config{}, "schema"), doctor.Problem, "messages_due")
}

func TestAutovacuumOptions(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	tuned, err := migrations.AutovacuumSQL(o.Schema, migrations.Autovacuum{DeadTuples: 500, CostDelay: new(time.Duration)})
	require.NoError(t, err)
	runFix(t, o, tuned)
	require.Empty(t, examine(t, o, doctor.Config{}, "autovacuum", "schema"))

	o.Exec(`ALTER TABLE @schema@.messages RESET (autovacuum_vacuum_scale_factor)`)
	runFix(t, o, one(t, examine(t, o, doctor.Config{}, "autovacuum"), doctor.Warning, "scale_factor").Fix)
	o.Exec(`ALTER TABLE @schema@.leases SET (autovacuum_enabled = off)`)
	runFix(t, o, one(t, examine(t, o, doctor.Config{}, "autovacuum"), doctor.Problem, "disabled on table leases").Fix)
	require.Empty(t, examine(t, o, doctor.Config{}, "autovacuum"))
}

func TestLocksThatLast(t *testing.T) {
	t.Parallel()
	for statement, want := range map[string]string{
		`SELECT @schema@._lock_queue('orders')`: "a queue lock",
		`LOCK @schema@.messages`:                "AccessExclusiveLock on table messages",
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			o := testqueue.New(t)
			tx, err := o.Pool.Begin(t.Context())
			require.NoError(t, err)
			defer tx.Rollback(t.Context())
			_, err = tx.Exec(t.Context(), o.SQL(statement))
			require.NoError(t, err)

			finding := one(t, examine(t, o, doctor.Config{}, "lock"), doctor.Problem, want, "idle in transaction")
			runFix(t, o, sqlIn(finding.Fix))
			eventually(t, o, "lock", 0)
		})
	}
}
