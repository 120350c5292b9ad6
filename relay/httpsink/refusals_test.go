package httpsink_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/breaker"
	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/sinkenv"
)

func TestARefusalSaysWhetherASuccessFollowedIt(t *testing.T) {
	server := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if body(r) == "bad" {
			w.WriteHeader(http.StatusBadRequest)
		}
	})
	// A key's messages go together, so the last of the batch is posted before the third.
	outcomes := open(t, server.URL+"#concurrency=1").Write(t.Context(), []relay.Message{
		sinkenv.Message("s", "a", "bad"), sinkenv.Message("s", "b", "good"), sinkenv.Message("s", "c", "bad"), sinkenv.Message("s", "b", "good"),
	})
	for i, followed := range map[int]bool{0: true, 2: false} {
		var refusal *breaker.Concurrent
		require.ErrorAs(t, outcomes[i], &refusal)
		require.Equal(t, followed, refusal.Followed, "message %d", i)
	}
}
