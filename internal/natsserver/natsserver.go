// Package natsserver embeds a private NATS server with JetStream, on loopback.
package natsserver

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/postern-outbox/postern/internal/loopback"
)

const startTimeout = time.Minute

// Config describes a server. The zero value is ready to use.
type Config struct {
	// Port defaults to a free one.
	Port int
	// Options may change the server's options, for authentication, TLS, limits
	// or clustering. It is called before every start.
	Options func(*server.Options)
}

// Server is a NATS server in this process. It keeps its port and its streams
// from one start to the next, until Close.
type Server struct {
	cfg Config
	dir string

	mu      sync.Mutex
	running *server.Server
}

// Start returns a server that accepts connections.
func Start(cfg Config) (*Server, error) {
	var err error
	if cfg.Port == 0 {
		if cfg.Port, err = loopback.FreePort(); err != nil {
			return nil, err
		}
	}
	s := &Server{cfg: cfg}
	if s.dir, err = os.MkdirTemp("", "postern-nats-"); err != nil {
		return nil, fmt.Errorf("start NATS: %w", err)
	}
	if err := s.Start(); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// URL returns the address that clients connect to.
func (s *Server) URL() string { return "nats://" + s.Addr() }

// Addr returns the server's host:port.
func (s *Server) Addr() string { return loopback.Addr(s.cfg.Port) }

// Embedded returns the underlying server, or nil while it is stopped.
func (s *Server) Embedded() *server.Server {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.running
}

// Start starts a stopped server again. It does nothing to a running one.
func (s *Server) Start() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running != nil {
		return nil
	}
	opts := &server.Options{Host: loopback.Host, Port: s.cfg.Port, JetStream: true, StoreDir: s.dir, NoSigs: true}
	if s.cfg.Options != nil {
		s.cfg.Options(opts)
	}
	ns, err := server.NewServer(opts)
	if err != nil {
		return fmt.Errorf("start NATS: %w", err)
	}
	fatal := make(fatalLog, 1)
	ns.SetLogger(fatal, false, false)
	ns.Start()
	for deadline := time.Now().Add(startTimeout); !ns.ReadyForConnections(50 * time.Millisecond); {
		if len(fatal) == 0 && time.Now().Before(deadline) {
			continue
		}
		ns.Shutdown()
		ns.WaitForShutdown()
		fatal.Fatalf("not ready after %s", startTimeout)
		return fmt.Errorf("start NATS: %w", <-fatal)
	}
	s.running = ns
	return nil
}

// Stop shuts the server down and keeps its streams.
func (s *Server) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running != nil {
		s.running.Shutdown()
		s.running.WaitForShutdown()
		s.running = nil
	}
}

// Restart is Stop, then Start.
func (s *Server) Restart() error {
	s.Stop()
	return s.Start()
}

// Close stops the server and deletes its streams.
func (s *Server) Close() error {
	s.Stop()
	return os.RemoveAll(s.dir)
}

// fatalLog keeps the first fatal error, since the server reports a failed
// start only through its log.
type fatalLog chan error

func (l fatalLog) Fatalf(format string, args ...any) {
	select {
	case l <- fmt.Errorf(format, args...):
	default:
	}
}

func (fatalLog) Noticef(string, ...any) {}
func (fatalLog) Warnf(string, ...any)   {}
func (fatalLog) Errorf(string, ...any)  {}
func (fatalLog) Debugf(string, ...any)  {}
func (fatalLog) Tracef(string, ...any)  {}
