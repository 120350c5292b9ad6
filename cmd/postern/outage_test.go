package main

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
)

func TestAnOutageShowsInAnotherProcess(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	var mended atomic.Bool
	sink := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if !mended.Load() {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))
	t.Cleanup(sink.Close)
	c.Fill("hooks", 40, 0)
	runDaemon(t, c.args("relay", "--from", "hooks", "--to", sink.URL)...)

	failing := c.Await("hooks", func(q broker.QueueStatus) bool { return q.Retrying.N > 0 })
	require.Zero(t, failing.Scheduled.N)
	c.Age("hooks", 80*time.Second)
	require.Regexp(t, `(?s)hooks( +\d+){6} +[1-9]m\d+s +no\n.*failing for [1-9]m.*answered 500`, c.ok("status"))
	diagnosis := c.answer("", "doctor")
	require.Equal(t, exitFailure, diagnosis.code)
	require.Regexp(t, `PROBLEM \(stalled\)\n.*answered 500`, diagnosis.stdout)

	mended.Store(true)
	c.Await("hooks", func(q broker.QueueStatus) bool { return q == broker.QueueStatus{Queue: "hooks"} })
}
