package sinkenv

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/backoff"
	"github.com/postern-outbox/postern/internal/loopback"
	"github.com/postern-outbox/postern/relay"
)

// SlowLink returns the address of a proxy that carries bytes towards address at
// the given rate per connection, and answers at full speed.
func SlowLink(t *testing.T, address string, bytesPerSecond int) string {
	ctx := t.Context()
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", loopback.Addr(0))
	require.NoError(t, err)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	carry := func(client net.Conn) {
		defer func() { _ = client.Close() }()
		server, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err != nil {
			return
		}
		ctx, cut := context.WithCancel(ctx)
		defer cut()
		context.AfterFunc(ctx, func() { _, _ = client.Close(), server.Close() })
		running.Go(func() {
			defer cut()
			_, _ = io.Copy(client, server)
		})
		for {
			_, err := io.CopyN(server, client, int64(bytesPerSecond/100))
			if err != nil || !backoff.Sleep(ctx, 10*time.Millisecond) {
				return
			}
		}
	}
	running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() { carry(client) })
		}
	})
	return listener.Addr().String()
}

// TimesOut writes a batch that is too large for the sink's timeout. Each failure
// must be a timeout, since that is what makes a route try a smaller batch.
func TimesOut(t *testing.T, sink relay.Sink, batch ...relay.Message) {
	t.Helper()
	failures := 0
	for _, err := range sink.Write(t.Context(), batch) {
		if err == nil || errors.Is(err, relay.ErrSkipped) {
			continue
		}
		failures++
		netErr, ok := errors.AsType[net.Error](err)
		require.True(t, errors.Is(err, context.DeadlineExceeded) || ok && netErr.Timeout(), "not a timeout: %v", err)
	}
	require.Positive(t, failures, "the batch was not too large")
}

// Bulk returns n messages without a key, of size bytes each.
func Bulk(subject string, n, size int) []relay.Message {
	batch, payload := make([]relay.Message, n), strings.Repeat("x", size)
	for i := range batch {
		batch[i] = Message(subject, "", payload)
	}
	return batch
}
