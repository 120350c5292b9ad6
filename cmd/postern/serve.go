package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/pflag"

	"github.com/postern-outbox/postern/broker/dashboard"
)

// serve answers on address until stop is called.
func (a *app) serve(address string, handler http.Handler) (url string, stop func(), err error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return "", nil, err
	}
	requests, endRequests := context.WithCancel(context.Background())
	server := &http.Server{
		Handler: handler, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute,
		BaseContext: func(net.Listener) context.Context { return requests },
		ErrorLog:    slog.NewLogLogger(a.log.Handler(), slog.LevelWarn),
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			a.log.Error("no longer serving", "address", address, "error", err)
		}
	}()
	bound := listener.Addr().(*net.TCPAddr)
	if url = "http://" + bound.String(); bound.IP.IsUnspecified() {
		url = "http://localhost:" + strconv.Itoa(bound.Port)
	}
	return url, func() {
		endRequests()
		_ = server.Close() // the listener's error says nothing of use
		<-done
	}, nil
}

// dashboardFlags are the settings that "ui" and "relay" share.
type dashboardFlags struct {
	address, token, hosts string
	readOnly              bool
	// prefix starts the flags' names.
	prefix string
}

func (f *dashboardFlags) add(flags *pflag.FlagSet, prefix string) {
	f.prefix = prefix
	flags.StringVar(&f.token, prefix+"token", "", "`secret` that the dashboard asks for; needed beyond loopback (default $POSTERN_DASHBOARD_TOKEN)")
	flags.StringVar(&f.hosts, prefix+"hosts", "", "host `names` under which the dashboard is reached, with commas between")
	flags.BoolVar(&f.readOnly, prefix+"read-only", false, "let the dashboard change nothing")
}

// handler completes cfg from the flags. Its errors are wrong usage.
func (f *dashboardFlags) handler(cfg dashboard.Config) (http.Handler, error) {
	cfg.Token, cfg.ReadOnly = strings.TrimSpace(cmp.Or(f.token, os.Getenv("POSTERN_DASHBOARD_TOKEN"))), f.readOnly
	cfg.Hosts = strings.Fields(strings.ReplaceAll(f.hosts, ",", " "))
	address, err := net.ResolveTCPAddr("tcp", f.address)
	if err != nil {
		return nil, usagef("the dashboard's %w; write it as 127.0.0.1:7678", err)
	}
	if !address.IP.IsLoopback() && cfg.Token == "" {
		return nil, usagef("the dashboard shows payloads, so on %q it needs --%stoken or POSTERN_DASHBOARD_TOKEN; or bind it to 127.0.0.1", f.address, f.prefix)
	}
	handler, err := dashboard.New(cfg)
	if err != nil {
		return nil, usageError{err}
	}
	return handler, nil
}

// outboxName tells outboxes apart without a user or a password.
func outboxName(pool *pgxpool.Pool, schema string) string {
	conn := pool.Config().ConnConfig
	return strings.ToValidUTF8(fmt.Sprintf("%s:%d/%s/%s", conn.Host, conn.Port, cmp.Or(conn.Database, conn.User), schema), "?")
}
