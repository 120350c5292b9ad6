package main

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/postern-outbox/postern/cmd/postern/internal/demo"
	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/outbox"
)

const demoMaxMessages = 10_000_000

// demoCommand gives the demo its servers, its input and its relay.
type demoCommand struct {
	app      *app
	cmd      *cobra.Command
	messages int
	keyField string
	file     io.Reader // nil to make up orders
}

func newDemoCommand(a *app) *cobra.Command {
	d := &demoCommand{app: a}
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

func (d *demoCommand) run(ctx context.Context) (err error) {
	box, err := d.app.startSandbox(ctx, pgserver.Config{StatStatements: true}, 0)
	if err != nil && strings.Contains(err.Error(), "pg_stat_statements") {
		// Some systems package it apart from the server.
		box, err = d.app.startSandbox(ctx, pgserver.Config{}, 0)
	}
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, box.close()) }()
	cfg := demo.Config{
		Pool: box.pool, Schema: d.app.schema, NATSURL: box.nats.URL(), Orders: d.messages, Out: d.cmd.OutOrStdout(),
		Relay: func(ctx context.Context, to string) error { return d.relay(ctx, box.postgres.URL(), to) },
	}
	if d.file != nil {
		cfg.Load = func(ctx context.Context, publisher *outbox.Publisher, sent func([]outbox.Message, []outbox.Receipt)) (int, error) {
			return lineLoader{publisher: publisher, queue: demo.Queue, keyField: d.keyField, sent: sent}.run(ctx, box.pool, d.file)
		}
	}
	demo.Say(cfg.Out, "Started", "a private PostgreSQL %d with durable commits, and NATS JetStream", box.postgres.Version())
	return demo.Run(ctx, cfg)
}

// relay runs the relay command itself, in this process.
func (d *demoCommand) relay(ctx context.Context, databaseURL, to string) error {
	logLevel := "warn"
	if d.cmd.Flags().Changed("log-level") {
		logLevel = d.app.logLevel
	}
	code := run(ctx, []string{
		"relay", "--drain", "--from", demo.Queue, "--to", to,
		"--database-url", databaseURL, "--schema", d.app.schema, "--log-level", logLevel, "--log-format", d.app.logFormat,
	}, nil, io.Discard, d.cmd.ErrOrStderr())
	if code != exitOK || ctx.Err() != nil {
		return errors.New("the relay did not deliver everything")
	}
	return nil
}
