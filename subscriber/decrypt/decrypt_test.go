package decrypt_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker/brokertest"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/outbox/keyring"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/subscriber/decrypt"
	"github.com/postern-outbox/postern/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestAMissingKeyPausesAndACorruptMessageDies(t *testing.T) {
	for _, batched := range []bool{false, true} {
		t.Run(fmt.Sprint("batched ", batched), func(t *testing.T) {
			t.Parallel()
			ctx, pool := t.Context(), testenv.Pool(t)
			schema := testenv.Schema(t, pool)
			ring, err := keyring.Parse("old:" + strings.Repeat("A", 43))
			require.NoError(t, err)
			rotated, err := keyring.Parse("new:" + strings.Repeat("Q", 43) + ",old:" + strings.Repeat("A", 43))
			require.NoError(t, err)
			publish := func(text string, hooks ...outbox.Hook) {
				publisher, err := outbox.New(outbox.Config{Schema: schema, Hooks: hooks})
				require.NoError(t, err)
				_, err = publisher.Publish(ctx, pool, outbox.Message{Queue: "q", Key: "k", Payload: []byte(text)})
				require.NoError(t, err)
			}
			publish("plain")
			publish("corrupt", ring.Seal, func(_ context.Context, m *outbox.Message) error {
				m.ID = "changed"
				return nil
			})
			publish("new key", rotated.Seal)
			publish("old key", ring.Seal)

			var handled []string
			handle := func(ctx context.Context, m *subscriber.Message) error {
				assert.Equal(t, 1, m.Attempt)
				assert.NotContains(t, m.Headers, keyring.Header)
				handled = append(handled, string(m.Payload))
				return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { return m.AckTx(ctx, tx) })
			}
			cfg := subscriber.Config{Queue: "q", Hooks: subscriber.Hooks{Stalled: func(_ string, cause error) {
				if cause != nil && assert.ErrorIs(t, cause, keyring.ErrUnknownKey) {
					ring.Replace(rotated)
				}
			}}}
			if batched {
				cfg.BatchHandler = decrypt.Batch(ring, func(ctx context.Context, batch []*subscriber.Message) (errs []error) {
					for _, m := range batch {
						errs = append(errs, handle(ctx, m))
					}
					return errs
				})
			} else {
				cfg.Handler, cfg.Middleware = handle, []subscriber.Middleware{decrypt.Middleware(ring)}
			}
			for _, result := range brokertest.Drain(t, pool, brokertest.Config{Schema: schema, Timeout: time.Minute}, cfg) {
				require.NotContains(t, string(result.Message.Payload), " key", "a hook saw the plain text")
			}
			require.Equal(t, []string{"plain", "new key", "old key"}, handled)

			var reasons []string
			require.NoError(t, pool.QueryRow(ctx, `SELECT array_agg(id || ': ' || error) FROM `+schema+`.dead_letters`).Scan(&reasons))
			require.Len(t, reasons, 1)
			require.Contains(t, reasons[0], "changed: the payload does not decrypt")
		})
	}
}
