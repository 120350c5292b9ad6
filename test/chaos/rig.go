//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/test/chaos/check"
)

// replicas is the number of relays, and of subscriber processes.
const replicas = 2

// rig is the system under test.
type rig struct {
	db                  database
	nats                cluster
	relays, subscribers []*process
	publishers          *publishers
	journal             journal
}

// start brings everything up, with bug planted unless it is nil. Close the rig even if that fails.
func (r *rig) start(ctx context.Context, o options, bug *bug, died func(error)) error {
	var servers errgroup.Group
	servers.Go(func() error { return r.nats.start(ctx, o.dir, died) })
	servers.Go(func() error { return r.db.start(ctx) })
	if err := servers.Wait(); err != nil {
		return err
	}
	migrate := exec.CommandContext(ctx, o.postern, "migrate", "up")
	migrate.Env = []string{"POSTERN_DATABASE_URL=" + r.db.url(r.db.server().Addr())}
	if output, err := migrate.CombinedOutput(); err != nil {
		return fmt.Errorf("postern migrate up: %w\n%s", err, output)
	}
	if bug != nil {
		if err := bug.plant(ctx, &r.db); err != nil {
			return err
		}
	}

	r.journal.lingerers = map[string][]*process{}
	for i := range replicas {
		relay := &process{name: fmt.Sprint("relay-", i), dir: o.dir, died: died}
		sub := &process{name: fmt.Sprint("subscriber-", i), dir: o.dir, died: died}
		r.relays, r.subscribers = append(r.relays, relay), append(r.subscribers, sub)
		if err := errors.Join(r.startRelay(relay, o.postern), r.startSubscriber(sub)); err != nil {
			return err
		}
	}
	url, err := r.db.addClient()
	if err != nil {
		return err
	}
	if r.publishers, err = startPublishers(ctx, url, o.seed, o.rate); err != nil {
		return err
	}
	return errors.Join(r.awaitDelivery(ctx), r.repair(ctx))
}

func (r *rig) startRelay(p *process, postern string) error {
	url, err := r.db.addClient()
	if err != nil {
		return err
	}
	toNATS, err := r.nats.network.addRoute(r.nats.addrs...)
	if err != nil {
		return err
	}
	p.env = []string{"POSTERN_DATABASE_URL=" + url}
	p.argv = []string{postern, "relay", "--from", relayQueue, "--to", "nats://" + toNATS.hosts() + "/" + streamName,
		"--lease", lease.String(), "--shutdown-timeout", shutdownTimeout.String()}
	return p.start()
}

func (r *rig) startSubscriber(p *process) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	url, err := r.db.addClient()
	if err != nil {
		return err
	}
	p.argv, p.env = []string{self, subscriberRole}, []string{"POSTERN_DATABASE_URL=" + url}
	p.output = func() io.Writer { return r.journal.newPage(p) }
	return p.start()
}

// awaitDelivery sends a message to each queue, and waits until those and all before them have left.
// It only paces the run: the checker times the recovery from what arrived.
func (r *rig) awaitDelivery(ctx context.Context) error {
	err := eventually(ctx, "a publisher's commit", func(ctx context.Context) error {
		var probes []outbox.Message
		for _, queue := range queues {
			probes = append(probes, outbox.Message{Queue: queue, Payload: []byte{succeed}})
		}
		return r.publishers.commit(ctx, probes...)
	})
	if err != nil {
		return err
	}
	return r.awaitDrained(ctx)
}

func (r *rig) awaitDrained(ctx context.Context) error {
	return r.db.await(ctx, "the queues to drain", `SELECT NOT EXISTS (SELECT FROM postern.messages WHERE created_at <= $1)`, time.Now())
}

// repair restores the redundancy that the next fault may use up.
func (r *rig) repair(ctx context.Context) error {
	_, err := r.nats.awaitHealthy(ctx)
	return errors.Join(err, r.db.repair(ctx))
}

// collect stops the clients and reads what happened. The publishers have stopped already.
func (r *rig) collect(ctx context.Context) (h check.History, err error) {
	for _, p := range slices.Concat(r.relays, r.subscribers) {
		if err := p.end(syscall.SIGTERM); err != nil {
			return h, err
		}
	}
	copies, err := r.nats.read(ctx)
	if err != nil {
		return h, err
	}
	h = check.History{Messages: r.publishers.messages, Deliveries: append(r.journal.deliveries(), copies...), Lease: lease}
	err = r.db.admin(ctx, func(conn *pgx.Conn) error {
		var id int
		rows, _ := conn.Query(ctx, `SELECT id FROM ledger`)
		_, err := pgx.ForEachRow(rows, []any{&id}, func() error {
			h.Messages[id].InLedger = true
			return nil
		})
		if err != nil {
			return err
		}
		var text string
		var diedAt time.Time
		rows, _ = conn.Query(ctx, `SELECT id, died_at FROM postern.dead_letters`)
		_, err = pgx.ForEachRow(rows, []any{&text, &diedAt}, func() error {
			h.DeadLetters = append(h.DeadLetters, check.DeadLetter{ID: parseID(text), At: check.At(diedAt)})
			return nil
		})
		return err
	})
	return h, err
}

func (r *rig) close() {
	for _, p := range slices.Concat(r.relays, r.subscribers) {
		_ = p.end(syscall.SIGKILL)
	}
	r.db.close()
	r.nats.close()
	if r.publishers != nil {
		r.publishers.stop()
	}
}
