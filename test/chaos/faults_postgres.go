//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

func restartPostgres(ctx context.Context, r *rig, rng *rand.Rand) error {
	return r.db.interrupt(ctx, r.db.server().Stop, rng)
}

func crashPostgres(ctx context.Context, r *rig, rng *rand.Rand) error {
	return r.db.interrupt(ctx, r.db.server().Crash, rng)
}

// interrupt halts the primary, and returns once it can commit again.
func (d *database) interrupt(ctx context.Context, halt func(context.Context) error, rng *rand.Rand) error {
	if err := halt(ctx); err != nil {
		return err
	}
	pause(ctx, between(rng, 0, lease))
	if err := d.server().Start(ctx); err != nil {
		return err
	}
	return errors.Join(d.wire(ctx, d.primary), d.awaitStandby(ctx))
}

const terminateSQL = `SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'`

func terminateBackends(ctx context.Context, r *rig, rng *rand.Rand) error {
	for range 3 {
		pause(ctx, between(rng, 0, 200*time.Millisecond))
		if err := r.db.exec(ctx, terminateSQL); err != nil {
			return err
		}
	}
	return nil
}

// exhaustConnections takes every slot that clients may use, and then ends the connections that they have.
func exhaustConnections(ctx context.Context, r *rig, rng *rand.Rand) error {
	d := &r.db
	hog := func() error {
		for range clientSlots {
			conn, err := pgconn.Connect(ctx, d.server().URL())
			if err != nil {
				return err
			}
			defer conn.Close(ctx)
		}
		if err := d.exec(ctx, terminateSQL); err != nil {
			return err
		}
		_, err := pgconn.Connect(ctx, d.url(d.server().Addr()))
		if refusal, ok := errors.AsType[*pgconn.PgError](err); !ok || refusal.Code != pgerrcode.TooManyConnections {
			return fmt.Errorf("a client was not refused for lack of connections, but got: %v", err)
		}
		pause(ctx, between(rng, lease/4, 3*lease/2))
		return nil
	}
	if err := hog(); err != nil {
		return err
	}
	if err := d.await(ctx, "free slots", `SELECT count(*) < $1 FROM pg_stat_activity WHERE usename = current_user`, clientSlots/4); err != nil {
		return err
	}
	return d.wire(ctx, d.primary)
}

// failOver loses the primary for good. The next repair puts a new standby in its place.
func failOver(ctx context.Context, r *rig, rng *rand.Rand) error {
	d := &r.db
	lost, old := d.primary, d.server()
	defer old.Close()
	if err := old.Crash(ctx); err != nil {
		return err
	}
	d.nodes[lost], d.primary = nil, 1-lost
	if err := d.wire(ctx, lost); err != nil {
		return err
	}
	pause(ctx, between(rng, 0, lease)) // meanwhile clients find only a read-only host
	return d.server().Promote(ctx)
}

// holdSnapshot keeps dead rows from being removed, and then has vacuum catch up under load.
func holdSnapshot(ctx context.Context, r *rig, rng *rand.Rand) error {
	const setAutovacuum = `ALTER TABLE postern.messages SET (autovacuum_enabled = %[1]t);
		ALTER TABLE postern.leases SET (autovacuum_enabled = %[1]t); ALTER TABLE postern.waiting_keys SET (autovacuum_enabled = %[1]t)`
	return r.db.admin(ctx, func(conn *pgx.Conn) error {
		exec := func(statements ...string) error {
			for _, sql := range statements {
				if _, err := conn.Exec(ctx, sql); err != nil {
					return err
				}
			}
			return nil
		}
		if err := exec(fmt.Sprintf(setAutovacuum, false), `BEGIN ISOLATION LEVEL REPEATABLE READ`, `SELECT pg_current_xact_id()`); err != nil {
			return err
		}
		pause(ctx, between(rng, 2*lease, 4*lease))
		return exec(`COMMIT`, fmt.Sprintf(setAutovacuum, true), `VACUUM postern.messages, postern.leases, postern.waiting_keys`)
	})
}

// togglePooler puts PgBouncer in front of every client, or takes it away. The faults that follow find it so.
func togglePooler(ctx context.Context, r *rig, _ *rand.Rand) error {
	r.db.pooled = !r.db.pooled
	return errors.Join(r.db.wire(ctx, 0), r.db.wire(ctx, 1))
}
