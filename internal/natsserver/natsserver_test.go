package natsserver_test

import (
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/postern-outbox/postern/internal/loopback"
	"github.com/postern-outbox/postern/internal/natsserver"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestRestartKeepsPortStoreAndOptions(t *testing.T) {
	s, err := natsserver.Start(natsserver.Config{Options: func(o *server.Options) { o.Authorization = "token" }})
	require.NoError(t, err)
	defer s.Close()
	url := s.URL()
	connect := func() jetstream.JetStream {
		conn, err := nats.Connect(url, nats.Token("token"), nats.NoReconnect())
		require.NoError(t, err)
		t.Cleanup(conn.Close)
		js, err := jetstream.New(conn)
		require.NoError(t, err)
		return js
	}
	js := connect()
	_, err = js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "kept"})
	require.NoError(t, err)
	_, err = js.Publish(t.Context(), "kept", nil)
	require.NoError(t, err)

	require.NoError(t, s.Restart())
	stream, err := connect().Stream(t.Context(), "kept")
	require.NoError(t, err)
	require.EqualValues(t, 1, stream.CachedInfo().State.Msgs)
	_, err = nats.Connect(url)
	require.ErrorIs(t, err, nats.ErrAuthorization)
}

func TestTakenPortIsReported(t *testing.T) {
	port, err := loopback.FreePort()
	require.NoError(t, err)
	first, err := natsserver.Start(natsserver.Config{Port: port})
	require.NoError(t, err)
	defer first.Close()
	_, err = natsserver.Start(natsserver.Config{Port: port})
	require.ErrorContains(t, err, loopback.Addr(port))
}
