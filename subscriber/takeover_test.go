package subscriber_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/store"
	"github.com/postern-outbox/postern/subscriber"
)

// The frozen side is played by hand, since a running subscriber would renew in time.
func TestRenewalAfterATakeoverChangesNothing(t *testing.T) {
	r, ctx := newRig(t), t.Context()
	r.publish("k", "a")
	frozen, err := store.NewDB(r.pool, r.schema).Open(rigQueue)
	require.NoError(t, err)
	defer frozen.Close(context.Background())
	const token = 1
	claimed, err := frozen.Claim(ctx, store.Request{Token: token, Lease: never, Count: 1, Timeout: patience, Bytes: 1 << 20})
	require.NoError(t, err)
	require.Len(t, claimed.Rows, 1)

	r.exec(`UPDATE @schema@.leases SET expires_at = now()`)
	heir := newBlocker()
	current := r.start(subscriber.Config{Handler: heir.handle, Lease: never})
	receive(t, heir.started)

	const state = `SELECT ARRAY(SELECT l::text FROM @schema@.leases l UNION ALL SELECT m::text FROM @schema@.messages m)`
	before := scalar[[]string](r, state)
	live, err := frozen.Renew(ctx, []int64{token}, 2*never, []int64{claimed.Rows[0].Seq})
	require.NoError(t, err)
	require.Empty(t, live)
	require.Equal(t, before, scalar[[]string](r, state))
	close(heir.opened)
	require.Equal(t, subscriber.Succeeded, receive(t, current.results).Outcome)
}
