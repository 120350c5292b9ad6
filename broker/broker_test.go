package broker_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/test/testenv"
)

func TestAMalformedListenURLIsRefusedWithoutItsPassword(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	for _, listenURL := range []string{"postgres://app:hunter2%zz@localhost/db", "postgres://app:x@hunter2@localhost/db"} {
		_, err := broker.New(pool, broker.Config{ListenURL: listenURL})
		require.ErrorContains(t, err, "listen URL")
		require.NotContains(t, err.Error(), "hunter2")
	}
}
