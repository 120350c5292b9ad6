// Package sinkenv holds what the sinks' own tests share: servers run on
// loopback, and short ways to make sinks and messages and to judge outcomes.
package sinkenv

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/ordered"
)

// Opener returns a function that makes a sink from a URL, as the command does.
// The sink is closed with the test.
func Opener[C any, S relay.Sink](parse func(string) (C, error), build func(C) (S, error)) func(*testing.T, string) relay.Sink {
	return func(t *testing.T, url string) relay.Sink {
		t.Helper()
		config, err := parse(url)
		require.NoError(t, err)
		sink, err := build(config)
		require.NoError(t, err)
		t.Cleanup(func() { _ = sink.Close() })
		return sink
	}
}

// Refuses checks that each URL is refused with an error that holds the given
// words, and never the word "hunter2", which stands for a secret.
func Refuses[C any, S relay.Sink](t *testing.T, parse func(string) (C, error), build func(C) (S, error), urls map[string]string) {
	t.Helper()
	for url, want := range urls {
		config, err := parse(url)
		if err == nil {
			_, err = build(config)
		}
		if assert.ErrorContains(t, err, want, url) {
			assert.NotContains(t, fmt.Sprintf("%v %+v", err, config), "hunter2", url)
		}
	}
}

var lastID atomic.Int64

// Message returns a message with a new id.
func Message(subject, key, payload string) relay.Message {
	id := fmt.Sprint("m", lastID.Add(1))
	return relay.Message{ID: id, Origin: "queue", Subject: subject, Key: key, Payload: []byte(payload), Time: time.Now()}
}

// Write writes a batch and checks its outcomes against a list of the words
// stored, rejected, failed, unavailable and skipped. It returns their text.
func Write(t *testing.T, sink relay.Sink, want string, batch ...relay.Message) string {
	t.Helper()
	outcomes := sink.Write(t.Context(), batch)
	text := fmt.Sprint(outcomes)
	require.Equal(t, strings.Fields(want), Kinds(outcomes), text)
	return text
}

// Kinds names the kind of each outcome.
func Kinds(outcomes []error) []string {
	kinds := make([]string, len(outcomes))
	for i, err := range outcomes {
		switch {
		case err == nil:
			kinds[i] = "stored"
		case errors.As(err, new(*relay.RejectedError)):
			kinds[i] = "rejected"
		case ordered.IsUnavailable(err):
			kinds[i] = "unavailable"
		case errors.Is(err, relay.ErrSkipped):
			kinds[i] = "skipped"
		default:
			kinds[i] = "failed"
		}
	}
	return kinds
}

// Rotation opens a sink whose URL ends with the name of a secret's file. The
// sink must wait and say why while the secret is wrong, and recover once the
// file holds the right one.
func Rotation(t *testing.T, open func(*testing.T, string) relay.Sink, url, right, why string, m relay.Message) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "secret")
	require.NoError(t, os.WriteFile(file, []byte("hunter2\n"), 0o600))
	sink := open(t, url+file)
	text := Write(t, sink, "unavailable", m)
	assert.Contains(t, text, why)
	err := sink.Check(t.Context())
	require.Error(t, err)
	assert.NotContains(t, text+err.Error(), "hunter2")

	require.NoError(t, os.WriteFile(file, []byte(right+"\r\n"), 0o600))
	require.NoError(t, sink.Check(t.Context()))
	Write(t, sink, "stored", m)
}
