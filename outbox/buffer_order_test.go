package outbox_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/outbox"
)

func TestBufferKeepsAKeysOrderAcrossAFailure(t *testing.T) {
	t.Parallel()
	f := newFixture(t, outbox.Config{})
	exec := func(sql string) {
		_, err := f.pool.Exec(t.Context(), `ALTER TABLE `+f.schema+`.messages `+sql)
		require.NoError(t, err)
	}
	exec(`ADD CONSTRAINT outage CHECK (id <> 'k1')`)
	b := f.buffer(outbox.BufferConfig{BatchSize: 2})
	keyed := func(id string) *outbox.Confirmation {
		return accept(t, b, outbox.Message{Queue: "q", Key: id[:1], ID: id})
	}
	wait := func(c *outbox.Confirmation) error {
		_, err := c.Wait(t.Context())
		return err
	}

	tx, _ := f.stall(b)
	k1, k2, k3, other := keyed("k1"), keyed("k2"), keyed("k3"), keyed("o1")
	require.NoError(t, tx.Commit(t.Context()))
	require.ErrorContains(t, wait(k1), "outage")
	require.ErrorContains(t, wait(k2), "outage")
	require.ErrorContains(t, wait(k3), "an earlier message of its key")
	receipt, err := other.Wait(t.Context())
	require.NoError(t, err)
	require.Equal(t, "o1", receipt.ID)
	require.NoError(t, wait(accept(t, b, outbox.Message{Queue: "elsewhere", Key: "k"})))

	require.ErrorContains(t, wait(keyed("k1")), "outage", "a second failure keeps its place")
	exec(`DROP CONSTRAINT outage`)
	require.Error(t, wait(keyed("k2")), "k1 comes first")
	require.NoError(t, wait(keyed("k1")))
	require.Error(t, wait(keyed("k4")), "k2 and k3 come first")
	for _, c := range []*outbox.Confirmation{keyed("k2"), keyed("k3"), keyed("k4"), keyed("k5")} {
		require.NoError(t, wait(c))
	}
	require.Equal(t, []string{"o1", "k1", "k2", "k3", "k4", "k5"}, f.storedIDs()["q"])
	require.ErrorContains(t, b.Close(t.Context()), "6 buffered messages were not confirmed")
}
