//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/internal/pgserver"
)

// clientSlots is how many connections the clients' role can have. As many again
// are reserved, so that the harness can take all of them and still get in.
const clientSlots = 60

// database is a primary and its synchronous standby. Clients reach the two
// through the network, and with pooled set through a PgBouncer each as well.
type database struct {
	// mu guards a failover against the faults that only look at the primary.
	mu      sync.Mutex
	nodes   [2]*pgserver.Server // nil between a failover and the next repair
	primary int

	poolers  [2]*pgserver.PgBouncer
	pooled   bool
	password string
	network  network
	// snapshot is a transaction that stays open until the next repair, or nil.
	snapshot *pgx.Conn
	// dir takes the logs.
	dir string
}

func (d *database) start(ctx context.Context, dir string) (err error) {
	d.password, d.dir = rand.Text(), dir
	// Only processes are killed, never the machine, so fsync would change nothing but the pace.
	d.nodes[0], err = pgserver.Start(ctx, pgserver.Config{NoFsync: true, Settings: map[string]string{
		"max_connections":                fmt.Sprint(2 * clientSlots),
		"superuser_reserved_connections": fmt.Sprint(clientSlots),
		"autovacuum_naptime":             "5s",
		"max_wal_size":                   "128MB", // keeps crash recovery short
		"wal_keep_size":                  "256MB",
		"wal_retrieve_retry_interval":    "100ms",
		"log_lock_waits":                 "on",
		"log_min_duration_statement":     "2s",
		"log_parameter_max_length":       "0",
		"log_autovacuum_min_duration":    "1s",
	}})
	if err != nil {
		return err
	}
	err = d.exec(ctx, `CREATE ROLE app LOGIN PASSWORD '`+d.password+`'; GRANT CREATE ON DATABASE postgres TO app;
		CREATE TABLE ledger (first bigint NOT NULL, last bigint NOT NULL); GRANT INSERT ON ledger TO app`)
	if err != nil {
		return err
	}
	return d.repair(ctx)
}

func (d *database) server() *pgserver.Server {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.nodes[d.primary]
}

// url is how clients connect: as an ordinary role.
func (d *database) url(hosts string) string {
	return "postgres://app:" + d.password + "@" + hosts + "/postgres?sslmode=disable"
}

// addClient returns a URL that lists both hosts, over links of its own.
func (d *database) addClient() (string, error) {
	r, err := d.network.addRoute(d.nodes[0].Addr(), d.nodes[1].Addr())
	return d.url(r.hosts()), err
}

// connect makes a superuser's connection straight to the primary.
func (d *database) connect(ctx context.Context) (*pgx.Conn, error) {
	primary := d.server()
	if primary == nil {
		return nil, errors.New("PostgreSQL has not started")
	}
	return pgx.Connect(ctx, primary.URL())
}

// closeConn takes nil too.
func closeConn(conn *pgx.Conn) {
	if conn != nil {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = conn.Close(ctx)
	}
}

// admin runs use on a connection of its own.
func (d *database) admin(ctx context.Context, use func(*pgx.Conn) error) error {
	conn, err := d.connect(ctx)
	if err != nil {
		return err
	}
	defer closeConn(conn)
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
			return errNotYet
		})
	})
}

// wire leads the clients' links to a node, through a new pooler if pooled is set.
// One that has seen its server refuse would turn clients away for 15 s more.
func (d *database) wire(ctx context.Context, node int) (err error) {
	old, upstream := d.poolers[node], ""
	d.poolers[node] = nil
	if old != nil {
		defer d.discardPooler(node, old)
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

// repair ends an old snapshot, makes a new standby if the last one was promoted, and waits until it is in step.
func (d *database) repair(ctx context.Context) (err error) {
	closeConn(d.snapshot)
	d.snapshot = nil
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

func (d *database) discard(node int, server *pgserver.Server) {
	keepLog(server.LogFile(), d.dir, fmt.Sprint("postgres-", node))
	_ = server.Close()
}

func (d *database) discardPooler(node int, pooler *pgserver.PgBouncer) {
	keepLog(pooler.LogFile(), d.dir, fmt.Sprint("pgbouncer-", node))
	_ = pooler.Close()
}

func (d *database) close() {
	closeConn(d.snapshot)
	d.network.close()
	for i, node := range d.nodes {
		if d.poolers[i] != nil {
			d.discardPooler(i, d.poolers[i])
		}
		if node != nil {
			d.discard(i, node)
		}
	}
}
