package relay_test

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/httpsink"
)

func TestABodyThatAFirewallBlocksHoldsUpNoOther(t *testing.T) {
	for _, status := range []int{http.StatusForbidden, http.StatusNotFound} {
		t.Run(http.StatusText(status), func(t *testing.T) {
			forEachSource(t, func(t *testing.T, f fixture) {
				var blocked, taken atomic.Int32
				webhook := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if body, _ := io.ReadAll(r.Body); bytes.HasPrefix(body, []byte("bad")) {
						blocked.Add(1)
						w.WriteHeader(status)
					} else {
						taken.Add(1)
					}
				}))
				t.Cleanup(webhook.Close)
				config, err := httpsink.ParseURL(webhook.URL)
				require.NoError(t, err)
				sink, err := httpsink.New(config)
				require.NoError(t, err)
				t.Cleanup(func() { _ = sink.Close() })

				f.publish(t, messages("bad", 1, 0)...)
				r := start(t, relay.Route{Source: f.source(tuning{maxAttempts: 1}), Sink: sink})
				eventually(t, "it has been tried again", func() bool { return blocked.Load() >= 4 })
				assert.Empty(t, f.deadLetters(t))
				f.publish(t, messages("good", 100, 0)...)
				eventually(t, "the others have arrived", func() bool { return taken.Load() == 100 })
				more := messages("more", 10_000, 0)
				eventually(t, "it has spent its attempt", func() bool {
					f.publish(t, more[0])
					more = more[1:]
					return r.Status()[0].DeadLettered == 1
				})
			})
		})
	}
}
