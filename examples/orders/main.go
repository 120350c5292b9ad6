// Orders is a small service built on Postern. An order is placed, and then paid
// and shipped, or it expires. With POSTERN_DATABASE_URL set, as postern dev prints it:
//
//	go run ./examples/orders -pay-within 1m
//	curl -d item=teapot localhost:8080/orders
//	curl -X POST localhost:8080/orders/1/payment
//	curl localhost:8080/orders/1
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/migrations"
	"github.com/postern-outbox/postern/outbox"
)

func main() {
	addr := flag.String("addr", "localhost:8080", "where to listen")
	payWithin := flag.Duration("pay-within", 15*time.Minute, "how long an order waits for its payment")
	flag.Parse()
	databaseURL := cmp.Or(os.Getenv("POSTERN_DATABASE_URL"), os.Getenv("DATABASE_URL"))
	if databaseURL == "" {
		log.Fatal("set POSTERN_DATABASE_URL; postern dev starts a database and prints its URL")
	}
	listener, err := net.Listen("tcp", *addr)
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, databaseURL, listener, *payWithin); err != nil {
		log.Fatal(err)
	}
}

// run serves requests and handles messages until ctx ends.
func run(ctx context.Context, databaseURL string, listener net.Listener, payWithin time.Duration) error {
	pool, err := pgxpool.New(ctx, databaseURL)
	if err != nil {
		return err
	}
	defer pool.Close()
	s, err := newShop(ctx, pool, payWithin)
	if err != nil {
		return err
	}
	b, err := broker.New(pool, broker.Config{})
	if err != nil {
		return err
	}

	server := &http.Server{Handler: s.routes(), ReadHeaderTimeout: 10 * time.Second}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return b.Subscribe(ctx, s.warehouse()) })
	group.Go(func() error { return b.Subscribe(ctx, s.expiry()) })
	group.Go(func() error {
		log.Printf("listening on http://%s", listener.Addr())
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
	group.Go(func() error {
		<-ctx.Done()
		ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
		defer cancel()
		return server.Shutdown(ctx)
	})
	return group.Wait()
}

func newShop(ctx context.Context, pool *pgxpool.Pool, payWithin time.Duration) (*shop, error) {
	if _, err := migrations.Up(ctx, pool, migrations.Config{}); err != nil {
		return nil, err
	}
	if _, err := pool.Exec(ctx, tables); err != nil {
		return nil, err
	}
	publisher, err := outbox.New(outbox.Config{})
	if err != nil {
		return nil, err
	}
	return &shop{pool: pool, publisher: publisher, payWithin: payWithin}, nil
}
