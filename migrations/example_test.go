package migrations_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/postern-outbox/postern/migrations"
	"github.com/postern-outbox/postern/test/testenv"
)

func ExampleUp() {
	ctx := context.Background()
	pool, cleanup := testenv.ExamplePool()
	defer cleanup()

	fmt.Println(migrations.Ready(ctx, pool, "events"))
	if _, err := migrations.Up(ctx, pool, migrations.Config{Schema: "events"}); err != nil {
		log.Panic(err)
	}
	fmt.Println(migrations.Ready(ctx, pool, "events"))
	// Output:
	// schema "events" is not installed in this database: run postern migrate up
	// <nil>
}

func ExampleAutovacuumSQL() {
	ctx := context.Background()
	pool, cleanup := testenv.ExamplePool()
	defer cleanup()

	// Let vacuum run at full speed on Postern's tables.
	settings := migrations.Autovacuum{CostDelay: new(time.Duration(0))}
	sql, err := migrations.AutovacuumSQL("postern", settings)
	if err != nil {
		log.Panic(err)
	}
	if _, err := pool.Exec(ctx, sql); err != nil {
		log.Panic(err)
	}
	fmt.Println(migrations.Check(ctx, pool, migrations.CheckConfig{Autovacuum: &settings}))
	// Output: [] <nil>
}

// Messages that may be lost get a schema of their own, beside the durable one.
func ExampleUp_unlogged() {
	ctx := context.Background()
	pool, cleanup := testenv.ExamplePool()
	defer cleanup()

	if _, err := migrations.Up(ctx, pool, migrations.Config{Schema: "clicks", Unlogged: true}); err != nil {
		log.Panic(err)
	}
	state, err := migrations.Status(ctx, pool, "clicks")
	fmt.Println(state.Unlogged, err)
	// Output: true <nil>
}
