package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/spf13/cobra"

	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/outbox"
)

const (
	demoQueue       = "orders"
	demoStream      = "ORDERS"
	demoMaxMessages = 10_000_000
)

// demo carries messages from PostgreSQL to JetStream and checks what arrived.
type demo struct {
	app      *app
	cmd      *cobra.Command
	messages int
	keyField string
	file     io.Reader // nil to make up orders

	box    *sandbox
	ledger *demoLedger
}

func newDemoCommand(a *app) *cobra.Command {
	d := &demo{app: a, ledger: newDemoLedger()}
	cmd := &cobra.Command{
		Use:   "demo [FILE]",
		Short: "Carry messages from PostgreSQL to JetStream on private servers, and verify them",
		Long: `Start a private PostgreSQL and NATS, commit orders together with their events
while some transactions roll back, relay the events into JetStream, and check the
stream against what was committed. Given a JSON Lines file, carry that instead.
It exits 1 on any difference, and leaves nothing behind.

It uses the installed PostgreSQL, or the one in $POSTERN_PG_BIN, and downloads
one if there is none.`,
		Example: "  postern demo --messages 50000\n  postern demo events.jsonl --key-field customer",
		Args:    cobra.MaximumNArgs(1),
		PreRunE: refuseDatabaseURL,
		RunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case d.messages < 1 || d.messages > demoMaxMessages:
				return usagef("--messages is %d: it must be between 1 and %d", d.messages, demoMaxMessages)
			case len(args) == 0 && d.keyField != "":
				return usagef("--key-field needs a file")
			case len(args) == 1 && cmd.Flags().Changed("messages"):
				return usagef("give either a file or --messages")
			case len(args) == 1 && args[0] == "-":
				d.file = cmd.InOrStdin()
			case len(args) == 1:
				file, err := os.Open(args[0])
				if err != nil {
					return err
				}
				defer file.Close()
				d.file = file
			}
			d.cmd = cmd
			err := d.run(cmd.Context())
			if err != nil && cmd.Context().Err() != nil {
				return errors.New("interrupted; the servers are stopped and their data is deleted")
			}
			return err
		},
	}
	cmd.Flags().IntVar(&d.messages, "messages", 20_000, "`number` of orders to commit")
	addKeyFieldFlag(cmd, &d.keyField)
	return cmd
}

func (d *demo) say(step, format string, args ...any) {
	fmt.Fprintf(d.cmd.OutOrStdout(), "%-10s %s\n", step, fmt.Sprintf(format, args...))
}

func (d *demo) run(ctx context.Context) (err error) {
	d.box, err = d.app.startSandbox(ctx, pgserver.Config{StatStatements: true}, 0)
	if err != nil && strings.Contains(err.Error(), "pg_stat_statements") {
		// Some systems package it apart from the server.
		d.box, err = d.app.startSandbox(ctx, pgserver.Config{}, 0)
	}
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.box.close()) }()
	d.say("Started", "a private PostgreSQL %d with durable commits, and NATS JetStream", d.box.postgres.Version())

	if err := d.publish(ctx); err != nil {
		return err
	}
	if err := d.relay(ctx); err != nil {
		return err
	}
	return d.verify(ctx)
}

func (d *demo) publish(ctx context.Context) error {
	publisher, err := outbox.New(outbox.Config{Schema: d.app.schema})
	if err != nil {
		return err
	}
	start := time.Now()
	if d.file == nil {
		if err := placeOrders(ctx, d.box.pool, publisher, d.messages, d.ledger); err != nil {
			return err
		}
		d.say("Committed", "%s, each in one transaction with its event, %s", countOf(len(d.ledger.committed), "order"), pace(d.messages, start))
		d.say("Aborted", "%s, after publishing", countOf(len(d.ledger.rolledBack), "transaction"))
		return nil
	}
	load := lineLoader{publisher: publisher, queue: demoQueue, keyField: d.keyField, sent: d.ledger.commit}
	count, err := load.run(ctx, d.box.pool, d.file)
	if err != nil {
		return err
	}
	if count == 0 {
		return errors.New("the file has no lines to carry")
	}
	d.say("Committed", "%s in one transaction, %s", countOf(count, "line"), pace(count, start))
	return nil
}

// relay runs the relay command itself, in this process.
func (d *demo) relay(ctx context.Context) error {
	logLevel := "warn"
	if d.cmd.Flags().Changed("log-level") {
		logLevel = d.app.logLevel
	}
	before, _ := d.statementsRun(ctx)
	start := time.Now()
	code := run(ctx, []string{
		"relay", "--drain", "--from", demoQueue, "--to", d.box.nats.URL() + "/" + demoStream + "?create=true",
		"--database-url", d.box.postgres.URL(), "--schema", d.app.schema, "--log-level", logLevel, "--log-format", d.app.logFormat,
	}, nil, io.Discard, d.cmd.ErrOrStderr())
	if code != exitOK || ctx.Err() != nil {
		return errors.New("the relay did not deliver everything")
	}
	count := len(d.ledger.committed)
	d.say("Relayed", "%s into JetStream %s", countOf(count, "message"), pace(count, start))
	if after, counted := d.statementsRun(ctx); counted {
		d.say("Spent", "%s on relaying, %.4f per message", countOf(after-before, "SQL statement"), float64(after-before)/float64(count))
	}
	return nil
}

// statementsRun is the server's own count of the statements that clients have sent it.
func (d *demo) statementsRun(ctx context.Context) (count int, counted bool) {
	err := d.box.pool.QueryRow(ctx,
		"SELECT coalesce(sum(calls), 0)::bigint FROM pg_stat_statements WHERE toplevel AND query NOT LIKE '%pg_stat_statements%'").Scan(&count)
	return count, err == nil
}

func (d *demo) verify(ctx context.Context) error {
	if err := readStream(ctx, d.box.nats.URL(), demoStream, d.ledger.arrive); err != nil {
		return fmt.Errorf("read the stream back: %w", err)
	}
	differences := d.ledger.differences()
	var left int
	if err := d.box.pool.QueryRow(ctx, "SELECT count(*) FROM "+pgx.Identifier{d.app.schema, "messages"}.Sanitize()).Scan(&left); err != nil {
		return err
	}
	if left > 0 {
		differences = append(differences, countOf(left, "message")+" left in the outbox")
	}
	if len(differences) > 0 {
		return fmt.Errorf("the stream differs from what was committed: %s", strings.Join(differences, "; "))
	}
	d.say("Verified", "by id: %s stored once each, byte for byte, and nothing else", countOf(len(d.ledger.committed), "committed message"))
	if keys := len(d.ledger.keys); keys > 0 {
		d.say("Verified", "by key: %s in order", countOf(keys, "key"))
	}
	d.say("Verified", "the outbox is empty")
	return nil
}

func pace(count int, start time.Time) string {
	elapsed := time.Since(start).Seconds()
	return fmt.Sprintf("in %.2f s (%s/s)", elapsed, withCommas(int(float64(count)/max(elapsed, 1e-6))))
}
