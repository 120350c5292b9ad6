package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/internal/schema"
)

func newDevCommand(a *app) *cobra.Command {
	var postgresPort, natsPort, dashboardPort uint16
	cmd := &cobra.Command{
		Use:   "dev",
		Short: "Run a private PostgreSQL and NATS to try things on",
		Long: `Run a private, migrated PostgreSQL, a NATS server with JetStream and the dashboard,
on loopback, until interrupted. Their data is then deleted.

It uses the installed PostgreSQL, or the one in $POSTERN_PG_BIN, and downloads
one if there is none.`,
		Example: "  postern dev\n  postern dev --postgres-port 5433 --nats-port 4222",
		Args:    cobra.NoArgs,
		PreRunE: refuseDatabaseURL,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			ctx := cmd.Context()
			box, err := a.startSandbox(ctx, pgserver.Config{Port: int(postgresPort)}, int(natsPort))
			if err != nil {
				return err
			}
			defer func() { err = errors.Join(err, box.close()) }()
			page, stop, err := a.serveDashboard(dashboardFlags{address: fmt.Sprint("127.0.0.1:", dashboardPort)}, box.pool, "")
			if err != nil {
				return err
			}
			defer stop()
			fmt.Fprintf(cmd.OutOrStdout(), devGreeting, box.postgres.Version(), box.postgres.URL(), box.nats.URL(), a.commandLine(), page)
			<-ctx.Done()
			return nil
		},
	}
	cmd.Flags().Uint16Var(&postgresPort, "postgres-port", 0, "`port` for PostgreSQL (default a free one)")
	cmd.Flags().Uint16Var(&natsPort, "nats-port", 0, "`port` for NATS (default a free one)")
	cmd.Flags().Uint16Var(&dashboardPort, "dashboard-port", 0, "`port` for the dashboard (default a free one)")
	return cmd
}

// The URL's password is printed on purpose: it is made for this run alone.
const devGreeting = `PostgreSQL %[1]d and NATS are running, and the schema is migrated. In another terminal:

  export POSTERN_DATABASE_URL='%[2]s'
  export NATS_URL='%[3]s'

  echo '{"order": 1, "customer": "c-7"}' | %[4]s publish orders --key-field customer
  %[4]s status
  %[4]s relay --from orders --to "$NATS_URL/ORDERS?create=true" --drain
  psql "$POSTERN_DATABASE_URL"

The dashboard is at %[5]s
Ctrl-C stops both servers and deletes their data.
`

// commandLine is how the user would call this program again, with the same schema.
func (a *app) commandLine() string {
	line := shellQuote(os.Args[0])
	if strings.Contains(os.Args[0], "go-build") {
		line = "go run ./cmd/postern"
	}
	if a.schema != schema.Default {
		line += " --schema " + shellQuote(a.schema)
	}
	return line
}

func shellQuote(word string) string {
	if strings.Trim(strings.ToLower(word), "abcdefghijklmnopqrstuvwxyz0123456789_-./") == "" {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
