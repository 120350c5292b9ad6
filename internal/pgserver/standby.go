package pgserver

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// StandbyConfig describes a streaming standby.
type StandbyConfig struct {
	// Synchronous makes every commit on the primary wait for this standby.
	Synchronous bool
}

// Standby starts a streaming copy of s, with the same settings and password.
// The caller closes it.
func (s *Server) Standby(ctx context.Context, cfg StandbyConfig) (*Server, error) {
	work, err := newWorkspace()
	if err != nil {
		return nil, fmt.Errorf("start standby: %w", err)
	}
	standby := &Server{bin: s.bin, password: s.password, work: work}
	if err := standby.follow(ctx, s, cfg); err != nil {
		return nil, errors.Join(fmt.Errorf("start standby: %w", err), standby.Close())
	}
	return standby, nil
}

func (s *Server) follow(ctx context.Context, primary *Server, cfg StandbyConfig) error {
	name := "standby_" + s.work.id()
	// The password goes through the environment, where other users cannot see it.
	s.work.env = append(s.work.env, "PGPASSWORD="+s.password)
	err := s.work.run(ctx, s.bin.path("pg_basebackup"), "--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync",
		fmt.Sprintf("--dbname=postgres://%s@%s?sslmode=disable&application_name=%s", superuser, primary.Addr(), name))
	if err != nil {
		return err
	}
	if err := onFreePort(&s.port, func() error { return s.Start(ctx) }); err != nil {
		return err
	}
	state := "async"
	if cfg.Synchronous {
		state = "sync"
		if err := primary.waitForStandbys(ctx, name); err != nil {
			return err
		}
	}
	return primary.await(ctx, fmt.Sprintf(
		"SELECT true FROM pg_stat_replication WHERE application_name = '%s' AND state = 'streaming' AND sync_state = '%s'", name, state))
}

// Promote turns a standby into a primary whose commits wait for no standby,
// and returns once it takes writes.
func (s *Server) Promote(ctx context.Context) error {
	if err := s.waitForStandbys(ctx, ""); err != nil {
		return fmt.Errorf("promote: %w", err)
	}
	if _, err := query(ctx, s.URL(), "SELECT pg_promote(wait => false)"); err != nil {
		return fmt.Errorf("promote: %w", err)
	}
	return s.await(ctx, "SELECT NOT pg_is_in_recovery()")
}

func (s *Server) waitForStandbys(ctx context.Context, names string) error {
	if _, err := query(ctx, s.URL(), "ALTER SYSTEM SET synchronous_standby_names = '"+names+"'"); err != nil {
		return err
	}
	_, err := query(ctx, s.URL(), "SELECT pg_reload_conf()")
	return err
}

// await polls until condition selects true.
func (s *Server) await(ctx context.Context, condition string) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		value, err := query(ctx, s.URL(), condition)
		if err != nil {
			return fmt.Errorf("wait for %q: %w", condition, err)
		}
		if value == "t" {
			return nil
		}
		time.Sleep(pollInterval)
	}
}
