//go:build compat

package compat

import (
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// delivery is a request that a webhook accepted.
type delivery struct {
	path, queue, id, payload string
	header                   http.Header
}

// webhook is a destination that notes the order of arrival.
type webhook struct {
	url string

	mu       sync.Mutex
	accepted []delivery
}

// newWebhook calls answer for one request at a time. Without it, all are accepted.
func newWebhook(t *testing.T, answer func(delivery) (status int)) *webhook {
	w := &webhook{}
	server := httptest.NewServer(http.HandlerFunc(func(reply http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			reply.WriteHeader(http.StatusInternalServerError)
			return
		}
		d := delivery{path: r.URL.Path, queue: r.Header.Get("Postern-Origin"), id: r.Header.Get("Postern-Id"), payload: string(body), header: r.Header}
		w.mu.Lock()
		defer w.mu.Unlock()
		status := http.StatusOK
		if answer != nil {
			status = answer(d)
		}
		if status == http.StatusOK {
			w.accepted = append(w.accepted, d)
		}
		reply.WriteHeader(status)
	}))
	t.Cleanup(server.Close)
	w.url = server.URL
	return w
}

func (w *webhook) deliveries() []delivery {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.accepted)
}

// checkOrder takes ids of the form KEY/N, where N counts from 1. A message may
// arrive again, but never before the one that precedes it in its key.
func checkOrder(t *testing.T, deliveries []delivery) {
	t.Helper()
	last := map[[2]string]int{}
	for _, d := range deliveries {
		key, place, _ := strings.Cut(d.id, "/")
		n, err := strconv.Atoi(place)
		require.NoError(t, err, d.id)
		lane := [2]string{d.queue, key}
		assert.LessOrEqual(t, n, last[lane]+1, "%s of the queue %s arrived before its predecessor", d.id, d.queue)
		last[lane] = max(last[lane], n)
	}
}
