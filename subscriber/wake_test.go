package subscriber_test

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

// With polls an hour apart, a single missed wake-up leaves a round unfinished.
func TestNoMessageWaitsForTheSlowPoll(t *testing.T) {
	r := newRig(t)
	arrived := make(chan string, 1000)
	quick := subscriber.Config{PollInterval: never, Handler: func(_ context.Context, m *subscriber.Message) error {
		arrived <- m.ID
		return nil
	}}
	// This one is first to the wake-up lock, and then has no room until the end.
	held := newBlocker()
	defer close(held.opened)
	r.start(subscriber.Config{PollInterval: never, Workers: 1, LeaseSize: 1, Handler: held.handle})
	r.untilAsleep()
	r.publish("", "running", "waiting")
	r.until(`SELECT count(*) = 2 FROM @schema@.leases`)
	others := []*running{r.start(quick), r.start(quick), r.start(quick)}

	random := rand.New(rand.NewPCG(1, 1))
	for round := range 60 {
		var open pgx.Tx
		if round%3 == 0 {
			open = r.publishOpen("", "long")
		}
		if round%10 == 9 {
			require.NoError(t, others[0].stop())
			others = append(others[1:], r.start(quick))
		}
		burst := 1 + random.IntN(2)*random.IntN(30)
		var publishers sync.WaitGroup
		for i := range burst {
			publishers.Go(func() {
				_, err := r.publisher.Publish(t.Context(), r.pool, jobs("", fmt.Sprint(round, "-", i))...)
				assert.NoError(t, err)
			})
		}
		publishers.Wait()
		for range burst {
			receiveWoken(t, arrived)
		}
		// Lands the next publish anywhere in the subscribers' way to sleep.
		time.Sleep(time.Duration(random.IntN(150)) * time.Millisecond)
		if open != nil {
			require.NoError(t, open.Commit(t.Context()))
			require.Equal(t, "long", receiveWoken(t, arrived))
		}
	}
}

func TestListenConnectionUsesThePoolsHooks(t *testing.T) {
	r := newRig(t)
	name := testenv.Name()
	pool := testenv.Connect(t, testenv.URL(t), func(cfg *pgxpool.Config) {
		database := cfg.ConnConfig.Database
		cfg.ConnConfig.Database = "only the hook knows"
		cfg.BeforeConnect = func(_ context.Context, conn *pgx.ConnConfig) error {
			conn.Database = database
			return nil
		}
		cfg.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, "SET application_name = "+name)
			return err
		}
	})
	r.startOn(r.broker(pool, ""), subscriber.Config{Handler: succeed})
	r.until(`SELECT EXISTS (SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
		WHERE locktype = 'advisory' AND objsubid = 1 AND mode = 'ExclusiveLock' AND application_name = '` + name + `')`)
}

// mutable is a connection that can stop passing on what it receives.
type mutable struct {
	net.Conn
	listening chan<- *mutable // told when the connection sends LISTEN
	muted     atomic.Bool
}

func (c *mutable) Write(p []byte) (int, error) {
	if bytes.Contains(p, []byte("LISTEN")) {
		c.listening <- c
	}
	return c.Conn.Write(p)
}

func (c *mutable) Read(p []byte) (int, error) {
	for {
		if n, err := c.Conn.Read(p); err != nil || !c.muted.Load() {
			return n, err
		}
	}
}

func TestSilentListenConnectionIsReplaced(t *testing.T) {
	r := newRig(t)
	listening := make(chan *mutable, 10)
	pool := testenv.Connect(t, testenv.URL(t), func(cfg *pgxpool.Config) {
		cfg.ConnConfig.AfterNetConnect = func(_ context.Context, _ *pgconn.Config, conn net.Conn) (net.Conn, error) {
			return &mutable{Conn: conn, listening: listening}, nil
		}
	})
	s := r.startOn(r.broker(pool, ""), subscriber.Config{Handler: succeed, PollInterval: never})
	r.untilAsleep()
	r.publish("", "heard")
	s.await(subscriber.Succeeded, 1)
	receive(t, listening).muted.Store(true)
	r.publish("", "unheard")
	require.Equal(t, []string{"unheard"}, s.await(subscriber.Succeeded, 1))
	receive(t, listening)
}
