package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/postern-outbox/postern/internal/dburl"
	"github.com/postern-outbox/postern/internal/readiness"
	"github.com/postern-outbox/postern/internal/schema"
)

// app holds what every command shares. Its fields are set before a command's RunE.
type app struct {
	// databaseURL is the flag or its variable. Empty leaves the choice to the PG* variables.
	databaseURL string
	// schema is a valid schema name.
	schema string
	// log writes to stderr.
	log *slog.Logger

	logFormat, logLevel string
	// started tells errors in the command line from errors in carrying it out.
	started bool
}

func (a *app) addFlags(root *cobra.Command) {
	// The variables are read later, since --help would print them as defaults.
	flags := root.PersistentFlags()
	flags.StringVar(&a.databaseURL, "database-url", "", "PostgreSQL `URL` (default $POSTERN_DATABASE_URL, $DATABASE_URL, then the PG* variables)")
	flags.StringVar(&a.schema, "schema", "postern", "`name` of the PostgreSQL schema that holds Postern's tables")
	flags.StringVar(&a.logFormat, "log-format", "text", "log `format`: text or json")
	flags.StringVar(&a.logLevel, "log-level", "info", "lowest `level` to log: debug, info, warn or error")
	completeWith(root, "log-format", "text", "json")
	completeWith(root, "log-level", "debug", "info", "warn", "error")
}

func completeWith(cmd *cobra.Command, flag string, choices ...string) {
	_ = cmd.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp))
}

// start checks the shared flags. Cobra calls it before every command.
func (a *app) start(cmd *cobra.Command, _ []string) error {
	if err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups()); err != nil {
		return err
	}
	// Most likely an unset shell variable; falling back could reach the wrong outbox.
	if cmd.Flags().Changed("database-url") && a.databaseURL == "" {
		return errors.New("--database-url is empty")
	}
	if a.schema == "" {
		return errors.New("--schema is empty")
	}
	a.databaseURL = cmp.Or(a.databaseURL, os.Getenv("POSTERN_DATABASE_URL"), os.Getenv("DATABASE_URL"))

	name, err := schema.Parse(a.schema)
	if err != nil {
		return fmt.Errorf("--schema: %w", err)
	}
	a.schema = name.String()

	var level slog.Level
	if err := level.UnmarshalText([]byte(a.logLevel)); err != nil {
		return fmt.Errorf("--log-level is %q: use debug, info, warn or error", a.logLevel)
	}
	options := &slog.HandlerOptions{Level: level}
	switch a.logFormat {
	case "text":
		a.log = slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), options))
	case "json":
		a.log = slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), options))
	default:
		return fmt.Errorf("--log-format is %q: use text or json", a.logFormat)
	}
	a.started = true
	return nil
}

// connect returns a pool on a database that answers. The caller closes it.
func (a *app) connect(ctx context.Context) (*pgxpool.Pool, error) {
	cfg, err := dburl.Parse(a.databaseURL)
	if err != nil {
		return nil, usageError{err}
	}
	pool, err := pgxpool.NewWithConfig(ctx, cfg)
	if err != nil {
		return nil, err
	}
	if err := pool.Ping(ctx); err != nil {
		pool.Close()
		if a.databaseURL == "" {
			return nil, fmt.Errorf("%w\nName the database with --database-url or POSTERN_DATABASE_URL; 'postern dev' starts one to try things on", err)
		}
		return nil, err
	}
	return pool, nil
}

// connectMigrated is connect for the commands that need Postern's tables.
func (a *app) connectMigrated(ctx context.Context) (*pgxpool.Pool, error) {
	name, err := schema.Parse(a.schema)
	if err != nil {
		return nil, err
	}
	pool, err := a.connect(ctx)
	if err != nil {
		return nil, err
	}
	if err := readiness.Check(ctx, pool, name, readiness.Scope{AnyOrder: true}); err != nil {
		pool.Close()
		return nil, err
	}
	return pool, nil
}

// isTerminal tells whether a command's input or output is a terminal.
func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}
