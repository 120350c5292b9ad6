package outbox_test

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/testenv"
	"github.com/postern-outbox/postern/outbox"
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
	return &fixture{Publisher: publisher, t: t, pool: pool, schema: cfg.Schema}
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
