// Package demo carries messages from PostgreSQL to JetStream, and checks what
// arrived against what was committed.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/cmd/postern/internal/human"
	"github.com/postern-outbox/postern/outbox"
)

// Queue is where the demo's messages are published.
const Queue = "orders"

const stream = "ORDERS"

// Config says where the demo runs and what it carries.
type Config struct {
	// Pool is on a private database in which Schema is migrated.
	Pool    *pgxpool.Pool
	Schema  string
	NATSURL string
	// Orders is how many orders to make up, unless Load is set.
	Orders int
	// Load publishes the user's lines to [Queue] in one transaction, tells sent of
	// each batch, and returns how many there were.
	Load func(ctx context.Context, publisher *outbox.Publisher, sent func([]outbox.Message, []outbox.Receipt)) (int, error)
	// Relay drains [Queue] into the sink with this URL.
	Relay func(ctx context.Context, to string) error
	Out   io.Writer
}

type demo struct {
	Config
	ledger *ledger
}

// Run publishes, relays and verifies, and writes a line for each step. Any difference is an error.
func Run(ctx context.Context, cfg Config) error {
	d := &demo{cfg, newLedger()}
	if err := d.publish(ctx); err != nil {
		return err
	}
	if err := d.relay(ctx); err != nil {
		return err
	}
	return d.verify(ctx)
}

// Say writes the line of one step.
func Say(out io.Writer, step, format string, args ...any) {
	fmt.Fprintf(out, "%-10s %s\n", step, fmt.Sprintf(format, args...))
}

func (d *demo) publish(ctx context.Context) error {
	publisher, err := outbox.New(outbox.Config{Schema: d.Schema})
	if err != nil {
		return err
	}
	start := time.Now()
	if d.Load == nil {
		if err := placeOrders(ctx, d.Pool, publisher, d.Orders, d.ledger); err != nil {
			return err
		}
		Say(d.Out, "Committed", "%s, each in one transaction with its event, %s", human.Count(len(d.ledger.committed), "order"), pace(d.Orders, start))
		Say(d.Out, "Aborted", "%s, after publishing", human.Count(len(d.ledger.rolledBack), "transaction"))
		return nil
	}
	count, err := d.Load(ctx, publisher, d.ledger.commit)
	if err != nil {
		return err
	}
	if count == 0 {
		return errors.New("the file has no lines to carry")
	}
	Say(d.Out, "Committed", "%s in one transaction, %s", human.Count(count, "line"), pace(count, start))
	return nil
}

func (d *demo) relay(ctx context.Context) error {
	before, _ := d.statementsRun(ctx)
	start := time.Now()
	if err := d.Relay(ctx, d.NATSURL+"/"+stream+"?create=true"); err != nil {
		return err
	}
	count := len(d.ledger.committed)
	Say(d.Out, "Relayed", "%s into JetStream %s", human.Count(count, "message"), pace(count, start))
	if after, counted := d.statementsRun(ctx); counted {
		Say(d.Out, "Spent", "%s on relaying, %.4f per message", human.Count(after-before, "SQL statement"), float64(after-before)/float64(count))
	}
	return nil
}

// statementsRun is the server's own count of the statements that clients have sent it.
func (d *demo) statementsRun(ctx context.Context) (count int, counted bool) {
	err := d.Pool.QueryRow(ctx,
		"SELECT coalesce(sum(calls), 0)::bigint FROM pg_stat_statements WHERE toplevel AND query NOT LIKE '%pg_stat_statements%'").Scan(&count)
	return count, err == nil
}

func (d *demo) verify(ctx context.Context) error {
	if err := ReadStream(ctx, d.NATSURL, stream, d.ledger.arrive); err != nil {
		return fmt.Errorf("read the stream back: %w", err)
	}
	differences := d.ledger.differences()
	b, err := broker.New(d.Pool, broker.Config{Schema: d.Schema})
	if err != nil {
		return err
	}
	status, err := b.Status(ctx, Queue)
	if err != nil {
		return err
	}
	q := status.Queues[0]
	if left := q.Ready.N + q.Leased.N + q.Scheduled.N + q.Retrying.N + q.Blocked.N; left > 0 {
		differences = append(differences, human.Count(int(left), "message")+" left in the outbox")
	}
	if len(differences) > 0 {
		return fmt.Errorf("the stream differs from what was committed: %s", strings.Join(differences, "; "))
	}
	Say(d.Out, "Verified", "by id: %s stored once each, byte for byte, and nothing else", human.Count(len(d.ledger.committed), "committed message"))
	if keys := len(d.ledger.keys); keys > 0 {
		Say(d.Out, "Verified", "by key: %s in order", human.Count(keys, "key"))
	}
	Say(d.Out, "Verified", "the outbox is empty")
	return nil
}

func pace(count int, start time.Time) string {
	elapsed := time.Since(start).Seconds()
	return fmt.Sprintf("in %.2f s (%s/s)", elapsed, human.Number(int(float64(count)/max(elapsed, 1e-6))))
}
