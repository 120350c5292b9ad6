package main

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/spf13/cobra"

	"github.com/postern-outbox/postern/internal/natsserver"
	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/migrations"
	"github.com/postern-outbox/postern/outbox"
)

// sandbox is a private, migrated PostgreSQL and a private NATS.
type sandbox struct {
	postgres *pgserver.Server
	nats     *natsserver.Server
	pool     *pgxpool.Pool
}

func (a *app) startSandbox(ctx context.Context, postgres pgserver.Config, natsPort int) (_ *sandbox, err error) {
	s := &sandbox{}
	defer func() {
		if err != nil {
			err = errors.Join(err, s.close())
		}
	}()
	s.nats, err = natsserver.Start(natsserver.Config{Port: natsPort, Options: func(o *server.Options) {
		o.MaxPayload = outbox.DefaultMaxPayloadBytes + 1<<20 // any payload, and its headers
	}})
	if err != nil {
		return nil, err
	}
	postgres.Logger = a.log
	if s.postgres, err = pgserver.Start(ctx, postgres); err != nil {
		return nil, err
	}
	if s.pool, err = pgxpool.New(ctx, s.postgres.URL()+"&pool_max_conns=10"); err != nil {
		return nil, err
	}
	_, err = migrations.Up(ctx, s.pool, migrations.Config{Schema: a.schema})
	return s, err
}

func (s *sandbox) close() (err error) {
	if s.pool != nil {
		s.pool.Close()
	}
	if s.postgres != nil {
		err = s.postgres.Close()
	}
	if s.nats != nil {
		err = errors.Join(err, s.nats.Close())
	}
	return err
}

// refuseDatabaseURL keeps a user from believing that the command used their database.
func refuseDatabaseURL(cmd *cobra.Command, _ []string) error {
	if cmd.Flags().Changed("database-url") {
		return usagef("%s starts a database of its own: leave out --database-url", cmd.Name())
	}
	return nil
}
