package natssink_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay/internal/sinkenv"
)

func TestASlowLinkTimesOutAndTakesLess(t *testing.T) {
	t.Parallel()
	srv := startServer(t, nil)
	createStream(t, srv.URL(), orders)
	sink := open(t, "nats://"+sinkenv.SlowLink(t, srv.Addr(), 100<<10)+"?timeout=200ms")
	sinkenv.TimesOut(t, sink, sinkenv.Bulk("orders", 2, 900<<10)...)
	storeAll(t, sink, sinkenv.Bulk("orders", 1, 100))
}

func TestAWriteThatQueuesBehindAnotherIsNotSilence(t *testing.T) {
	t.Parallel()
	srv := startServer(t, nil)
	createStream(t, srv.URL(), orders)
	conn := connect(t, srv.URL()).Conn()
	arrivals, err := conn.SubscribeSync("orders")
	require.NoError(t, err)
	require.NoError(t, conn.Flush())

	sink, first := open(t, "nats://"+sinkenv.SlowLink(t, srv.Addr(), 100<<10)+"?timeout=2s"), make(chan error, 1)
	go func() { first <- errors.Join(sink.Write(t.Context(), sinkenv.Bulk("orders", 70, 10<<10))...) }()
	_, err = arrivals.NextMsg(patience)
	require.NoError(t, err)
	expect(t, sink, "stored", message("1", "orders"))
	require.NoError(t, <-first)
}
