//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"syscall"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

func restartPostgres(ctx context.Context, r *rig, rng *rand.Rand) error {
	return r.db.interrupt(ctx, r.db.server().Stop, between(rng, 0, r.lease))
}

func crashPostgres(ctx context.Context, r *rig, rng *rand.Rand) error {
	return r.db.interrupt(ctx, r.db.server().Crash, between(rng, 0, r.lease))
}

// interrupt halts the primary, and returns once it can commit again.
func (d *database) interrupt(ctx context.Context, halt func(context.Context) error, down time.Duration) error {
	if err := halt(ctx); err != nil {
		return err
	}
	pause(ctx, down)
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
		pause(ctx, between(rng, r.lease/4, 3*r.lease/2))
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
	defer d.discard(lost, old)
	if err := old.Crash(ctx); err != nil {
		return err
	}
	d.mu.Lock()
	d.nodes[lost], d.primary = nil, 1-lost
	d.mu.Unlock()
	if err := d.wire(ctx, lost); err != nil {
		return err
	}
	pause(ctx, between(rng, 0, r.lease)) // meanwhile clients find only a read-only host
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
		pause(ctx, between(rng, 2*r.lease, 4*r.lease))
		return exec(`COMMIT`, fmt.Sprintf(setAutovacuum, true), `VACUUM postern.messages, postern.leases, postern.waiting_keys`)
	})
}

// restartUnderSnapshot restarts every subscriber behind the dead rows that an old snapshot
// keeps. The snapshot lasts until the next repair, so the recovery is timed under it.
func restartUnderSnapshot(ctx context.Context, r *rig, rng *rand.Rand) (err error) {
	if r.db.snapshot, err = r.db.connect(ctx); err != nil {
		return err
	}
	if _, err := r.db.snapshot.Exec(ctx, `BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()`); err != nil {
		return err
	}
	const bursts = 5
	step := between(rng, 2*r.lease, 4*r.lease) / bursts
	for range bursts {
		_ = r.publishers.commit(ctx, randomMessages(rng, burst)...) // one that fails leaves fewer dead rows
		pause(ctx, step)
	}
	return bounce(ctx, r.subscribers, []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL}[rng.IntN(2)], between(rng, 0, 500*time.Millisecond))
}

// togglePooler puts PgBouncer in front of every client, or takes it away. The faults that follow find it so.
func togglePooler(ctx context.Context, r *rig, _ *rand.Rand) error {
	r.db.pooled = !r.db.pooled
	return errors.Join(r.db.wire(ctx, 0), r.db.wire(ctx, 1))
}
