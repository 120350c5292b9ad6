package outbox_test

import (
	"context"
	"database/sql"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/test/testenv"
)

func (f *fixture) buffer(cfg outbox.BufferConfig) *outbox.Buffer {
	f.t.Helper()
	b, err := f.NewBuffer(f.pool, cfg)
	require.NoError(f.t, err)
	f.t.Cleanup(func() { _ = b.Close(f.t.Context()) })
	return b
}

func accept(t *testing.T, b *outbox.Buffer, m outbox.Message) *outbox.Confirmation {
	t.Helper()
	c, err := b.Publish(t.Context(), m)
	require.NoError(t, err)
	return c
}

// stall has the buffer stuck in the statement of one message, until the returned transaction ends.
func (f *fixture) stall(b *outbox.Buffer) (pgx.Tx, *outbox.Confirmation) {
	f.t.Helper()
	tx, m := f.begin(), outbox.Message{Queue: "stall", DedupKey: "stall"}
	f.publish(tx, m)
	c := accept(f.t, b, m)
	f.await(`SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'transactionid' AND strpos(query, $1) > 0`, f.schema)
	return tx, c
}

func TestBufferBatchesInOrderAndFlushesOnClose(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	b := f.buffer(outbox.BufferConfig{BatchSize: 100})
	tx, stalled := f.stall(b)
	var (
		confirmations []*outbox.Confirmation
		payload       = []byte{0}
		headers       = map[string]string{}
	)
	for i := range 250 {
		payload[0], headers["n"] = byte(i), fmt.Sprint(i)
		confirmations = append(confirmations, accept(t, b, outbox.Message{Queue: "q", Payload: payload, Headers: headers}))
	}
	_, err := b.Publish(t.Context(), outbox.Message{})
	require.ErrorIs(t, err, outbox.ErrInvalid)
	require.NoError(t, tx.Commit(t.Context()))
	require.NoError(t, b.Close(t.Context()))

	stored := f.stored()[1:]
	require.Len(t, stored, 250)
	for i, c := range confirmations {
		receipt, err := c.Wait(t.Context())
		require.NoError(t, err)
		require.Equal(t, outbox.Message{Queue: "q", ID: receipt.ID, Payload: []byte{byte(i)}, Headers: map[string]string{"n": fmt.Sprint(i)}}, stored[i])
	}
	var sizes []int
	require.NoError(t, f.pool.QueryRow(t.Context(), `SELECT ARRAY(
		SELECT count(*) FROM `+f.schema+`.messages WHERE queue = 'q' GROUP BY xmin::text ORDER BY min(seq))`).Scan(&sizes))
	require.Equal(t, []int{100, 100, 50}, sizes)

	receipt, err := stalled.Wait(t.Context())
	require.NoError(t, err)
	require.True(t, receipt.Duplicate)
	_, err = b.Publish(t.Context(), outbox.Message{Queue: "q"})
	require.ErrorIs(t, err, outbox.ErrClosed)
}

func TestBufferBlocksWhileItsWindowIsFull(t *testing.T) {
	t.Parallel()
	for name, cfg := range map[string]outbox.BufferConfig{"count": {MaxMessages: 3}, "bytes": {MaxBytes: 2500}} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, outbox.Config{})
			b, m := f.buffer(cfg), outbox.Message{Queue: "q", Payload: make([]byte, 1000)}
			tx, _ := f.stall(b)
			accept(t, b, m)
			accept(t, b, m)
			brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
			defer cancel()
			_, err := b.Publish(brief, m)
			require.ErrorIs(t, err, context.DeadlineExceeded)

			require.NoError(t, tx.Commit(t.Context()))
			m.Payload = make([]byte, 5000)
			receive(t, accept(t, b, m).Done())
			require.Len(t, f.storedIDs()["q"], 3)
		})
	}
}

func TestBufferConfirmsOnlyWhatCommitted(t *testing.T) {
	t.Parallel()
	for _, driver := range []string{"", "pgx", "postgres"} {
		f := newFixture(t, outbox.Config{})
		_, err := f.pool.Exec(t.Context(), fmt.Sprintf(`
			CREATE FUNCTION %[1]s.refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refused at commit'; END $$;
			CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON %[1]s.messages INITIALLY DEFERRED
			FOR EACH ROW WHEN (new.id = 'bad') EXECUTE FUNCTION %[1]s.refuse()`, f.schema))
		require.NoError(t, err)
		b := f.buffer(outbox.BufferConfig{})
		if driver != "" {
			db, err := sql.Open(driver, testenv.URL(t))
			require.NoError(t, err)
			defer db.Close()
			b, err = f.NewSQLBuffer(db, outbox.BufferConfig{})
			require.NoError(t, err)
		}

		receipt, err := accept(t, b, outbox.Message{Queue: "q", ID: "bad"}).Wait(t.Context())
		require.ErrorContains(t, err, "refused at commit", driver)
		require.Equal(t, "bad", receipt.ID)
		_, err = accept(t, b, outbox.Message{Queue: "q", ID: "good"}).Wait(t.Context())
		require.NoError(t, err)
		require.ErrorContains(t, b.Close(t.Context()), "1 buffered messages were not confirmed")
		require.Equal(t, []string{"good"}, f.storedIDs()["q"])
	}
}

func TestBufferGivesUpOnAStuckDatabase(t *testing.T) {
	t.Parallel()
	t.Run("at its timeout", func(t *testing.T) {
		f := newFixture(t, outbox.Config{})
		m := outbox.Message{Queue: "q", DedupKey: "d"}
		f.publish(f.begin(), m)
		c := accept(t, f.buffer(outbox.BufferConfig{Timeout: 50 * time.Millisecond}), m)
		receive(t, c.Done())
		_, err := c.Wait(t.Context())
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
	t.Run("when Close runs out of time", func(t *testing.T) {
		f := newFixture(t, outbox.Config{})
		b := f.buffer(outbox.BufferConfig{Timeout: time.Hour})
		f.stall(b)
		behind := accept(t, b, outbox.Message{Queue: "q"})
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		require.ErrorContains(t, b.Close(ended), "2 buffered messages were not confirmed")
		_, err := behind.Wait(t.Context())
		require.Error(t, err)
	})
}

func TestBufferStoresAllThatItAcceptedWhileClosing(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	b := f.buffer(outbox.BufferConfig{MaxMessages: 20})
	var (
		publishing sync.WaitGroup
		accepted   [8][]string
	)
	for i := range accepted {
		publishing.Go(func() {
			for n := 0; ; n++ {
				if _, err := b.Publish(t.Context(), outbox.Message{Queue: fmt.Sprint(i), ID: fmt.Sprint(n)}); err != nil {
					assert.ErrorIs(t, err, outbox.ErrClosed)
					return
				}
				accepted[i] = append(accepted[i], fmt.Sprint(n))
			}
		})
	}
	f.await(`SELECT count(*) > 500 FROM ` + f.schema + `.messages`)
	require.NoError(t, b.Close(t.Context()))
	publishing.Wait()
	stored := f.storedIDs()
	for i, ids := range accepted {
		require.Equal(t, ids, stored[fmt.Sprint(i)])
	}
}

func TestBufferRefusesATransactionAndBadSettings(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	_, err := f.NewBuffer(f.begin(), outbox.BufferConfig{})
	require.ErrorContains(t, err, "give it a pool")
	for _, cfg := range []outbox.BufferConfig{{MaxMessages: -1}, {MaxBytes: outbox.MaxBatchBytes + 1}, {BatchSize: outbox.MaxBatchMessages + 1}} {
		_, err := f.NewBuffer(f.pool, cfg)
		require.ErrorContains(t, err, "buffer config")
	}
}
