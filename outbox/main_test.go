package outbox_test

import (
	"cmp"
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// patience bounds every wait. It is far below the hour at which tests poll.
const patience = 30 * time.Second

// fixture is a migrated schema and a publisher for it.
type fixture struct {
	*outbox.Publisher
	t      *testing.T
	pool   *pgxpool.Pool
	schema string
	wake   outbox.Wake
	via    publishFunc
}

func newFixture(t *testing.T, cfg outbox.Config) *fixture {
	t.Helper()
	return fixtureOn(t, testenv.Pool(t), cfg)
}

func fixtureOn(t *testing.T, pool *pgxpool.Pool, cfg outbox.Config) *fixture {
	t.Helper()
	cfg.Schema = testenv.Schema(t, pool)
	publisher, err := outbox.New(cfg)
	require.NoError(t, err)
	return &fixture{Publisher: publisher, t: t, pool: pool, schema: cfg.Schema, wake: cmp.Or(cfg.Wake, outbox.WakeAuto)}
}

func (f *fixture) begin() pgx.Tx {
	f.t.Helper()
	tx, err := f.pool.Begin(f.t.Context())
	require.NoError(f.t, err)
	f.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	return tx
}

func (f *fixture) publish(tx outbox.Querier, msgs ...outbox.Message) []outbox.Receipt {
	f.t.Helper()
	receipts, err := f.Publish(f.t.Context(), tx, msgs...)
	require.NoError(f.t, err)
	return receipts
}

// stored returns the table's messages in order. DeliverAt is the due time.
func (f *fixture) stored() []outbox.Message {
	f.t.Helper()
	rows, _ := f.pool.Query(f.t.Context(), `
		SELECT queue, id, payload, coalesce(key, ''), coalesce(subject, ''), headers, coalesce(dedup_key, ''), due_at
		FROM `+f.schema+`.messages ORDER BY seq`)
	msgs, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (m outbox.Message, err error) {
		var due *time.Time
		err = row.Scan(&m.Queue, &m.ID, &m.Payload, &m.Key, &m.Subject, &m.Headers, &m.DedupKey, &due)
		if due != nil {
			m.DeliverAt = due.UTC()
		}
		return m, err
	})
	require.NoError(f.t, err)
	return msgs
}

// storedIDs returns the ids that each queue holds, in order.
func (f *fixture) storedIDs() map[string][]string {
	f.t.Helper()
	ids := map[string][]string{}
	for _, m := range f.stored() {
		ids[m.Queue] = append(ids[m.Queue], m.ID)
	}
	return ids
}

func receive[T any](t *testing.T, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(patience):
		require.FailNow(t, "nothing arrived")
		panic("unreachable")
	}
}

// publishFunc publishes one message, from Go or from SQL.
type publishFunc func(f *fixture, tx outbox.Querier, m outbox.Message) (outbox.Receipt, error)

func viaGo(f *fixture, tx outbox.Querier, m outbox.Message) (outbox.Receipt, error) {
	receipts, err := f.Publish(f.t.Context(), tx, m)
	if err != nil {
		return outbox.Receipt{}, err
	}
	return receipts[0], nil
}

func viaSQL(f *fixture, tx outbox.Querier, m outbox.Message) (outbox.Receipt, error) {
	var id *string
	err := tx.QueryRow(f.t.Context(), `SELECT `+f.schema+`.publish($1, $2::bytea, key => $3, subject => $4, headers => $5,
		id => $6, delay => $7, deliver_at => $8, dedup_key => $9, wake => $10)`,
		m.Queue, m.Payload, m.Key, m.Subject, m.Headers, m.ID,
		pgtype.Interval{Microseconds: m.Delay.Microseconds(), Valid: m.Delay != 0},
		pgtype.Timestamptz{Time: m.DeliverAt, Valid: !m.DeliverAt.IsZero()}, m.DedupKey, string(f.wake)).Scan(&id)
	if id == nil {
		return outbox.Receipt{ID: m.ID, Duplicate: true}, err
	}
	return outbox.Receipt{ID: *id}, err
}

// bothWays runs a test with a fixture whose send publishes from Go, and with one whose send uses SQL.
func bothWays(t *testing.T, cfg outbox.Config, test func(*testing.T, *fixture)) {
	for name, publish := range map[string]publishFunc{"Go": viaGo, "SQL": viaSQL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, cfg)
			f.via = publish
			test(t, f)
		})
	}
}

func (f *fixture) send(tx outbox.Querier, m outbox.Message) outbox.Receipt {
	f.t.Helper()
	receipt, err := f.via(f, tx, m)
	require.NoError(f.t, err)
	return receipt
}

func (f *fixture) broker() *broker.Broker {
	f.t.Helper()
	b, err := broker.New(f.pool, broker.Config{Schema: f.schema, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(f.t, err)
	return b
}

// subscribe runs a subscriber until the test ends. It does not poll, so whatever it gets has woken it.
func (f *fixture) subscribe(cfg subscriber.Config) {
	cfg.PollInterval = cmp.Or(cfg.PollInterval, time.Hour)
	b, stopped := f.broker(), make(chan error)
	go func() { stopped <- b.Subscribe(f.t.Context(), cfg) }()
	f.t.Cleanup(func() { require.NoError(f.t, <-stopped) })
}

// deliveries returns a queue's messages, once its subscriber has fallen asleep.
func (f *fixture) deliveries(queue string) <-chan *subscriber.Message {
	f.t.Helper()
	c := make(chan *subscriber.Message, 1000)
	f.subscribe(subscriber.Config{Queue: queue, Handler: func(_ context.Context, m *subscriber.Message) error {
		c <- m
		return nil
	}})
	f.await(`SELECT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock'
		AND (classid::bigint << 32 | objid::bigint) = `+f.schema+`._gate($1))`, queue)
	return c
}

func (f *fixture) await(condition string, args ...any) {
	f.t.Helper()
	require.Eventually(f.t, func() (holds bool) {
		return f.pool.QueryRow(f.t.Context(), condition, args...).Scan(&holds) == nil && holds
	}, patience, 5*time.Millisecond, condition)
}
