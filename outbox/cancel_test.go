package outbox_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
)

func (f *fixture) cancel(tx outbox.Querier, queue, dedupKey string) outbox.CancelResult {
	f.t.Helper()
	result, err := f.Cancel(f.t.Context(), tx, queue, dedupKey)
	require.NoError(f.t, err)
	return result
}

func TestADeduplicationKeyHoldsWhileItsMessageIsInTheQueue(t *testing.T) {
	t.Parallel()
	bothWays(t, outbox.Config{}, func(t *testing.T, f *fixture) {
		duplicate := func(queue, id string) bool {
			return f.send(f.pool, outbox.Message{Queue: queue, ID: id, DedupKey: "d"}).Duplicate
		}
		require.False(t, duplicate("q", "first"))
		require.True(t, duplicate("q", "waiting"))
		require.False(t, duplicate("other", "elsewhere"))

		started, finish := make(chan string, 2), make(chan struct{})
		f.subscribe(subscriber.Config{Queue: "q", Handler: func(_ context.Context, m *subscriber.Message) error {
			started <- m.ID
			<-finish
			return nil
		}})
		assert.Equal(t, "first", receive(t, started))
		assert.True(t, duplicate("q", "handling"))
		assert.Equal(t, outbox.Leased, f.cancel(f.pool, "q", "d"))
		close(finish)

		f.await(`SELECT NOT EXISTS (SELECT FROM ` + f.schema + `.messages WHERE queue = 'q')`)
		require.Equal(t, outbox.NotFound, f.cancel(f.pool, "q", "d"))
		require.False(t, duplicate("q", "afterwards"))
		require.Equal(t, "afterwards", receive(t, started))
	})
}

func TestDeduplicationKeepsTheFirstOfABatchAndItsOrder(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	var msgs []outbox.Message
	for i, dedupKey := range []string{"z", "", "a", "z", "", "m", "a"} {
		msgs = append(msgs, outbox.Message{Queue: "q", Key: "k", ID: fmt.Sprint(i), DedupKey: dedupKey})
	}
	for i, receipt := range f.publish(f.pool, msgs...) {
		require.Equal(t, i == 3 || i == 6, receipt.Duplicate, i)
	}
	require.Equal(t, []string{"0", "1", "2", "4", "5"}, f.storedIDs()["q"])
}

func TestOppositeBatchesDoNotDeadlock(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	forward := make([]outbox.Message, 9)
	for i := range forward {
		forward[i] = outbox.Message{Queue: "q", DedupKey: fmt.Sprint(i)}
	}
	backward := slices.Clone(forward)
	slices.Reverse(backward)

	// A third transaction holds the middle key, so that both batches are under way at once.
	middle := f.begin()
	f.publish(middle, forward[4])
	var publishing sync.WaitGroup
	for _, batch := range [][]outbox.Message{forward, backward} {
		publishing.Go(func() {
			_, err := f.Publish(t.Context(), f.pool, batch...)
			assert.NoError(t, err)
		})
	}
	f.await(`SELECT count(*) = 2 FROM pg_stat_activity WHERE wait_event = 'transactionid' AND strpos(query, $1) > 0`, f.schema)
	require.NoError(t, middle.Rollback(t.Context()))
	publishing.Wait()
	require.Len(t, f.stored(), len(forward))
}

func TestCancelBelongsToItsTransaction(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	f.publish(f.pool, outbox.Message{Queue: "q", ID: "old", DedupKey: "d", Delay: time.Hour}, outbox.Message{Queue: "other", ID: "other", DedupKey: "d"})

	tx := f.begin()
	require.Equal(t, outbox.Cancelled, f.cancel(tx, "q", "d"))
	require.NoError(t, tx.Rollback(t.Context()))

	tx = f.begin()
	require.Equal(t, outbox.Cancelled, f.cancel(tx, "q", "d"))
	require.False(t, f.publish(tx, outbox.Message{Queue: "q", ID: "new", DedupKey: "d"})[0].Duplicate)
	require.NoError(t, tx.Commit(t.Context()))
	require.Equal(t, map[string][]string{"q": {"new"}, "other": {"other"}}, f.storedIDs())
}

func TestAnOpenCancelHoldsUpOnlyItsOwnKey(t *testing.T) {
	t.Parallel()
	for name, want := range map[string][]string{"COMMIT": {"behind"}, "ROLLBACK": {"target", "behind"}} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, outbox.Config{})
			f.publish(f.pool,
				outbox.Message{Queue: "q", ID: "target", Key: "k", DedupKey: "d"},
				outbox.Message{Queue: "q", ID: "behind", Key: "k"},
				outbox.Message{Queue: "q", ID: "unrelated"})
			tx := f.begin()
			require.Equal(t, outbox.Cancelled, f.cancel(tx, "q", "d"))

			delivered := make(chan string, 3)
			f.subscribe(subscriber.Config{Queue: "q", Handler: func(_ context.Context, m *subscriber.Message) error {
				delivered <- m.ID
				return nil
			}})
			require.Equal(t, "unrelated", receive(t, delivered))
			_, err := tx.Exec(t.Context(), name)
			require.NoError(t, err)
			for _, id := range want {
				require.Equal(t, id, receive(t, delivered))
			}
		})
	}
}

func TestEitherTheCancelOrTheLeaseWins(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	var handled sync.Map
	f.subscribe(subscriber.Config{Queue: "q", Handler: func(_ context.Context, m *subscriber.Message) error {
		handled.Store(m.ID, true)
		return nil
	}})
	results := map[string]outbox.CancelResult{}
	for i := range 300 {
		id := fmt.Sprint(i)
		f.publish(f.pool, outbox.Message{Queue: "q", ID: id, DedupKey: id})
		time.Sleep(time.Duration(i%10) * 200 * time.Microsecond) // sweeps the cancel across the lease
		results[id] = f.cancel(f.pool, "q", id)
	}
	f.await(`SELECT NOT EXISTS (SELECT FROM ` + f.schema + `.messages)`)
	for id, result := range results {
		_, wasHandled := handled.Load(id)
		require.Equal(t, result != outbox.Cancelled, wasHandled, "message %s, whose cancel said %s", id, result)
	}
}
