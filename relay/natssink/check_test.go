package natssink_test

import (
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/sinkenv"
)

func TestCheckFailsWhereAWriteWould(t *testing.T) {
	t.Parallel()
	srv := startServer(t, func(o *server.Options) {
		o.Users = []*server.User{{Username: "admin", Password: "pw"}, {Username: "app", Password: "pw", Permissions: &server.Permissions{
			Publish: &server.SubjectPermission{Deny: []string{"orders.secret", "$JS.API.STREAM.CREATE.FORBIDDEN"}},
		}}}
	})
	admin, app := "nats://admin:pw@"+srv.Addr(), "nats://app:pw@"+srv.Addr()
	js := connect(t, admin)
	createStream(t, admin, orders)
	createStream(t, admin, jetstream.StreamConfig{Name: "QUIET", Subjects: []string{"quiet"}, NoAck: true})
	createStream(t, admin, jetstream.StreamConfig{Name: "FULL", Subjects: []string{"full"}, MaxMsgs: 1, Discard: jetstream.DiscardNew})
	_, err := js.Publish(t.Context(), "full", nil)
	require.NoError(t, err)
	sealed := createStream(t, admin, jetstream.StreamConfig{Name: "SEALED", Subjects: []string{"sealed"}}).CachedInfo().Config
	sealed.Sealed = true
	_, err = js.UpdateStream(t.Context(), sealed)
	require.NoError(t, err)

	for suffix, want := range map[string]string{
		"?subject=orders.secret":                  `may not publish to subject "orders.secret"`,
		"/ORDERS?subject=invoices.{id}":           `the sink publishes to "invoices.>"`,
		"/ORDERS?subject=invoices&create=true":    `the sink publishes to "invoices"`,
		"/QUIET?subject=quiet&timeout=100ms":      "no_ack",
		"/FULL?subject=full":                      "is full",
		"/SEALED?subject=sealed":                  "is sealed",
		"/FORBIDDEN?subject=a&create=true":        "$JS.API.STREAM.CREATE.FORBIDDEN",
		"/THREE?subject=b&create=true&replicas=3": "not in a cluster",
		"/ASKEW?subject=c&create=true&subjects=d": `takes the subjects ["d"]`,
	} {
		sink := open(t, app+suffix)
		assert.ErrorContains(t, sink.Check(t.Context()), want, suffix)
		assert.Error(t, sink.Write(t.Context(), sinkenv.Bulk("s", 1, 1))[0], suffix)
	}
}

func TestCheckReachesNoSubscriber(t *testing.T) {
	t.Parallel()
	srv := startServer(t, nil)
	createStream(t, srv.URL(), orders)
	checkReachesNoSubscriber(t, srv.URL())
}

func checkReachesNoSubscriber(t *testing.T, url string) {
	conn := connect(t, url).Conn()
	heard, err := conn.SubscribeSync("orders.>")
	require.NoError(t, err)
	require.NoError(t, conn.Flush())
	sink := open(t, conn.ConnectedUrl()+"/ORDERS?subject=orders.new")
	require.NoError(t, sink.Check(t.Context()))
	storeAll(t, sink, []relay.Message{message("1", "s")})
	first, err := heard.NextMsg(patience)
	require.NoError(t, err)
	assert.Equal(t, "1", string(first.Data))
	assert.Len(t, readAll(t, url, "ORDERS"), 1)
}
