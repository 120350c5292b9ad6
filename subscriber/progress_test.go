package subscriber_test

import (
	"context"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

// narrowConn reads at a limited rate, and counts what it carries.
type narrowConn struct {
	net.Conn
	carried *atomic.Int64
}

const narrowBytesPerSecond = 400_000

func (c narrowConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p[:min(len(p), 16<<10)])
	c.carried.Add(int64(n))
	time.Sleep(time.Duration(n) * time.Second / narrowBytesPerSecond)
	return n, err
}

func TestDeliveryGoesOnOverANarrowLink(t *testing.T) {
	t.Parallel()
	// Each backlog takes longer to cross than the 3 s that a claim may last.
	for name, c := range map[string]struct {
		count int
		size  string
		// waste bounds the bytes carried, as a multiple of the payloads.
		waste float64
	}{
		"many messages": {200, "20000", 1.6},
		"one large one": {1, "1500000", 3.5},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.publish("", numbered("m", c.count)...)
			r.exec(`UPDATE @schema@.messages SET payload = repeat('x', ` + c.size + `)::bytea`)
			payloads := scalar[float64](r, `SELECT sum(octet_length(payload)) FROM @schema@.messages`)
			var carried atomic.Int64
			pool := testenv.Connect(t, testenv.URL(t), func(cfg *pgxpool.Config) {
				cfg.ConnConfig.AfterNetConnect = func(_ context.Context, _ *pgconn.Config, conn net.Conn) (net.Conn, error) {
					return narrowConn{conn, &carried}, nil
				}
			})
			s := r.startOn(r.broker(pool, ""), subscriber.Config{Handler: succeed, Lease: 3 * time.Second, LeaseSize: 2000, Drain: true})
			require.NoError(t, receive(t, s.done))
			require.Len(t, s.await(subscriber.Succeeded, c.count), c.count)
			require.Less(t, float64(carried.Load()), c.waste*payloads)
		})
	}
}

func TestDeliveryGoesOnUnderAShortStatementTimeout(t *testing.T) {
	r := newRig(t)
	snapshot, err := r.pool.Begin(t.Context())
	require.NoError(t, err)
	defer snapshot.Rollback(context.Background())
	_, err = snapshot.Exec(t.Context(), `SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1`)
	require.NoError(t, err)
	// Dead rows, timers, a held key's backlog and an expired lease, and no stored cursor to start from.
	r.exec(strings.ReplaceAll(`INTO_MESSAGES 'dead', NULL, NULL FROM generate_series(1, 400000);
		DELETE FROM @schema@.messages;
		INTO_MESSAGES 'timer', NULL, now() + interval '1 day' FROM generate_series(1, 50000);
		INTO_MESSAGES 'held', 'held', NULL FROM generate_series(1, 20000);
		INSERT INTO @schema@.dead_letters VALUES (0, now(), now(), 1, true, 'jobs', 'holder', 'held', NULL, NULL, '', '');
		INSERT INTO @schema@.waiting_keys VALUES ('infinity', 0, 'jobs', 'held');
		INTO_MESSAGES 'wanted', n, NULL FROM generate_series(1, 6000) n;
		INSERT INTO @schema@.leases (token, expires_at, last_seq, has_parked, queue, seqs, key_hashes)
		SELECT 1, now(), max(seq), false, 'jobs', array_agg(seq ORDER BY seq), array_agg(hashtext(key) ORDER BY seq)
		FROM @schema@.messages WHERE id = 'wanted';
		INTO_MESSAGES 'wanted', NULL, NULL FROM generate_series(1, 4000)`,
		"INTO_MESSAGES", `INSERT INTO @schema@.messages (created_at, queue, payload, id, key, due_at) SELECT now(), 'jobs', '',`))

	pool := testenv.Connect(t, testenv.URL(t), func(cfg *pgxpool.Config) { cfg.ConnConfig.RuntimeParams["statement_timeout"] = "100ms" })
	s := r.startOn(r.broker(pool, ""), subscriber.Config{Handler: succeed, Drain: true})
	require.NoError(t, receive(t, s.done))
	require.Len(t, s.await(subscriber.Succeeded, 10_000), 10_000)
	require.Equal(t, 70_000, r.remaining())
}
