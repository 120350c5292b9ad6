//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/internal/pgserver"
)

// clientSlots is how many connections the clients' role can have. As many again
// are reserved, so that the harness can take all of them and still get in.
const clientSlots = 60

// database is a primary and its synchronous standby. Clients reach the two
// through the network, and with pooled set through a PgBouncer each as well.
type database struct {
	nodes    [2]*pgserver.Server // nil between a failover and the next repair
	poolers  [2]*pgserver.PgBouncer
	primary  int
	pooled   bool
	password string
	network  network
}

func (d *database) start(ctx context.Context) (err error) {
	d.password = rand.Text()
	// Only processes are killed, never the machine, so fsync would change nothing but the pace.
	d.nodes[0], err = pgserver.Start(ctx, pgserver.Config{NoFsync: true, Settings: map[string]string{
		"max_connections":                fmt.Sprint(2 * clientSlots),
		"superuser_reserved_connections": fmt.Sprint(clientSlots),
		"autovacuum_naptime":             "5s",
		"max_wal_size":                   "128MB", // keeps crash recovery short
		"wal_keep_size":                  "256MB",
		"wal_retrieve_retry_interval":    "100ms",
	}})
	if err != nil {
		return err
	}
	err = d.exec(ctx, `CREATE ROLE app LOGIN PASSWORD '`+d.password+`'; GRANT CREATE ON DATABASE postgres TO app;
		CREATE TABLE ledger (id bigint NOT NULL); GRANT INSERT ON ledger TO app`)
	if err != nil {
		return err
	}
	return d.repair(ctx)
}

func (d *database) server() *pgserver.Server { return d.nodes[d.primary] }

// url is how clients connect: as an ordinary role.
func (d *database) url(hosts string) string {
	return "postgres://app:" + d.password + "@" + hosts + "/postgres?sslmode=disable"
}

// addClient returns a URL that lists both hosts, over links of its own.
func (d *database) addClient() (string, error) {
	r, err := d.network.addRoute(d.nodes[0].Addr(), d.nodes[1].Addr())
	return d.url(r.hosts()), err
}

// admin runs use on a superuser's connection straight to the primary.
func (d *database) admin(ctx context.Context, use func(*pgx.Conn) error) error {
	conn, err := pgx.Connect(ctx, d.server().URL())
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	return use(conn)
}

func (d *database) exec(ctx context.Context, sql string) error {
	return d.admin(ctx, func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, sql)
		return err
	})
}

// await waits until a query on the primary selects true.
func (d *database) await(ctx context.Context, what, condition string, args ...any) error {
	return d.admin(ctx, func(conn *pgx.Conn) error {
		return eventually(ctx, what, func(ctx context.Context) error {
			var holds bool
			if err := conn.QueryRow(ctx, condition, args...).Scan(&holds); err != nil || holds {
				return err
			}
			return errors.New("it has not happened")
		})
	})
}

// wire leads the clients' links to a node, through a new pooler if pooled is set.
// One that has seen its server refuse would turn clients away for 15 s more.
func (d *database) wire(ctx context.Context, node int) (err error) {
	old, upstream := d.poolers[node], ""
	d.poolers[node] = nil
	if old != nil {
		defer old.Close()
	}
	switch server := d.nodes[node]; {
	case server == nil:
	case d.pooled:
		if d.poolers[node], err = server.PgBouncer(ctx); err != nil {
			return err
		}
		upstream = d.poolers[node].Addr()
	default:
		upstream = server.Addr()
	}
	for _, r := range d.network {
		err = errors.Join(err, r[node].lead(upstream))
	}
	return err
}

// repair makes a new standby if the last one was promoted, and waits until it is in step.
func (d *database) repair(ctx context.Context) (err error) {
	if standby := 1 - d.primary; d.nodes[standby] == nil {
		if d.nodes[standby], err = d.server().Standby(ctx, pgserver.StandbyConfig{Synchronous: true}); err != nil {
			return err
		}
		if err := d.wire(ctx, standby); err != nil {
			return err
		}
	}
	return d.awaitStandby(ctx)
}

func (d *database) awaitStandby(ctx context.Context) error {
	return d.await(ctx, "the standby", `SELECT EXISTS (SELECT FROM pg_stat_replication WHERE state = 'streaming' AND sync_state = 'sync')`)
}

func (d *database) close() {
	d.network.close()
	for i, node := range d.nodes {
		if d.poolers[i] != nil {
			_ = d.poolers[i].Close()
		}
		if node != nil {
			_ = node.Close()
		}
	}
}
