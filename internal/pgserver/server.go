// Package pgserver runs a private, throwaway PostgreSQL for the demo, for
// development, and for tests and benchmarks.
//
// A server listens on loopback only and asks for a random password. It does
// not outlive the process that started it, however that process ends.
package pgserver

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/postern-outbox/postern/internal/loopback"
)

const superuser = "postgres"

// Config describes a server. The zero value is a durable server with
// PostgreSQL's own defaults.
type Config struct {
	// Port defaults to a free one.
	Port int
	// Settings are added to postgresql.conf, so ALTER SYSTEM overrides them.
	Settings map[string]string
	// NoFsync is for tests. Commits still survive Crash, but not a power cut.
	NoFsync bool
	// StatStatements installs pg_stat_statements, tracking nested statements.
	StatStatements bool
	// Logger is told when the binaries have to be downloaded.
	Logger *slog.Logger
}

// Server is a PostgreSQL cluster in a temporary directory. It keeps its port
// and its data from one start to the next, until Close.
type Server struct {
	bin      binaries
	password string
	port     int
	work     *workspace

	mu      sync.Mutex
	running *process
}

// Start creates a cluster and returns once it accepts connections. The context
// bounds only the start.
func Start(ctx context.Context, cfg Config) (*Server, error) {
	bin, err := findBinaries(ctx, cfg.Logger)
	if err != nil {
		return nil, err
	}
	s := &Server{bin: bin, password: rand.Text(), port: cfg.Port}
	if s.work, err = newWorkspace(); err != nil {
		return nil, fmt.Errorf("start PostgreSQL: %w", err)
	}
	if err := s.create(ctx, cfg); err != nil {
		return nil, errors.Join(fmt.Errorf("start PostgreSQL: %w", err), s.Close())
	}
	return s, nil
}

func (s *Server) create(ctx context.Context, cfg Config) error {
	if err := s.work.write("password", s.password); err != nil {
		return err
	}
	err := s.work.run(ctx, s.bin.path("initdb"), "--pgdata=data", "--username="+superuser, "--pwfile=password",
		"--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync")
	if err != nil {
		return err
	}
	conf, err := os.ReadFile(s.work.path("data/postgresql.conf"))
	if err != nil {
		return err
	}
	if err := s.work.write("data/postgresql.conf", string(conf)+cfg.conf()); err != nil {
		return err
	}
	if err := onFreePort(&s.port, func() error { return s.Start(ctx) }); err != nil {
		return err
	}
	if cfg.StatStatements {
		_, err = query(ctx, s.URL(), "CREATE EXTENSION pg_stat_statements")
	}
	return err
}

func (cfg Config) conf() string {
	settings := map[string]string{"unix_socket_directories": ""}
	if cfg.NoFsync {
		settings["fsync"] = "off"
	}
	if cfg.StatStatements {
		settings["shared_preload_libraries"] = "pg_stat_statements"
		settings["pg_stat_statements.track"] = "all"
	}
	maps.Copy(settings, cfg.Settings)
	escape := strings.NewReplacer(`'`, `''`, `\`, `\\`)
	var b strings.Builder
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		fmt.Fprintf(&b, "%s = '%s'\n", name, escape.Replace(settings[name]))
	}
	return b.String()
}

// URL connects as the superuser to the database "postgres".
func (s *Server) URL() string { return s.urlAt(s.Addr()) }

func (s *Server) urlAt(addr string) string {
	u := url.URL{Scheme: "postgres", User: url.UserPassword(superuser, s.password), Host: addr, Path: "postgres", RawQuery: "sslmode=disable"}
	return u.String()
}

// Addr returns the server's host:port.
func (s *Server) Addr() string { return loopback.Addr(s.port) }

// Version returns PostgreSQL's major version.
func (s *Server) Version() int { return s.bin.major }

// Log returns the end of the server's log.
func (s *Server) Log() string { return s.work.log() }

// Start starts a stopped or crashed server again, and returns once it accepts
// connections. It does nothing to a running one.
func (s *Server) Start(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running != nil {
		return nil
	}
	var err error
	s.running, err = s.work.serve(ctx, s.URL(), s.bin.path("postgres"), "-D", "data", "-h", loopback.Host, "-p", strconv.Itoa(s.port))
	return err
}

// Stop disconnects every client and shuts down cleanly, keeping the data.
func (s *Server) Stop(ctx context.Context) error { return s.halt(ctx, fast) }

// Crash shuts down with no checkpoint, so the next start has to recover.
func (s *Server) Crash(ctx context.Context) error { return s.halt(ctx, immediate) }

func (s *Server) halt(ctx context.Context, mode shutdown) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running == nil {
		return nil
	}
	if err := s.running.stop(ctx, mode); err != nil {
		return fmt.Errorf("stop PostgreSQL: %w", err)
	}
	s.running = nil
	return nil
}

// Restart is Stop, then Start.
func (s *Server) Restart(ctx context.Context) error {
	if err := s.Stop(ctx); err != nil {
		return err
	}
	return s.Start(ctx)
}

// Close ends the server and deletes its data. It may be called twice.
func (s *Server) Close() error {
	return errors.Join(s.Crash(context.Background()), s.work.remove())
}

// query runs sql on a connection of its own and returns the first value, if any.
func query(ctx context.Context, databaseURL, sql string) (string, error) {
	conn, err := pgconn.Connect(ctx, databaseURL)
	if err != nil {
		return "", err
	}
	defer conn.Close(ctx)
	results, err := conn.Exec(ctx, sql).ReadAll()
	if err != nil || len(results) == 0 || len(results[0].Rows) == 0 {
		return "", err
	}
	return string(results[0].Rows[0][0]), nil
}

// onFreePort calls start with *port set. Unless the caller chose the port, it
// tries another when some other process took it first.
func onFreePort(port *int, start func() error) (err error) {
	if *port != 0 {
		return start()
	}
	for range 3 {
		if *port, err = loopback.FreePort(); err != nil {
			return err
		}
		if err = start(); err == nil || !strings.Contains(err.Error(), "already in use") {
			break
		}
	}
	return err
}

// LogFile returns the path of the whole log, which Close removes.
func (s *Server) LogFile() string { return s.work.path("log") }
