//go:build linux

package main

import (
	"io"
	"net"
	"net/http"
	"sync"

	"github.com/postern-outbox/postern/internal/loopback"
	"github.com/postern-outbox/postern/test/chaos/check"
)

// webhook is the destination that the harness serves itself, so that it can refuse
// what it likes. It records every request before it answers.
type webhook struct {
	server *http.Server
	url    string

	mu sync.Mutex
	// forAll is the answer to every request while it is not zero.
	forAll   int
	requests []check.Delivery
	// failures counts, by message id, the requests that were not taken.
	failures map[int]int
	refusals int
	outages  []check.Outage
}

func (w *webhook) start() error {
	listener, err := net.Listen("tcp", loopback.Addr(0))
	if err != nil {
		return err
	}
	w.url, w.server = "http://"+listener.Addr().String()+"/", &http.Server{Handler: w}
	go func() { _ = w.server.Serve(listener) }() // returns when the server is closed
	return nil
}

func (w *webhook) ServeHTTP(response http.ResponseWriter, request *http.Request) {
	payload, err := io.ReadAll(request.Body)
	if err != nil { // its sender was killed, or gave up
		response.WriteHeader(http.StatusRequestTimeout)
		return
	}
	header := request.Header
	sum := checksum(header.Get("Postern-Origin"), header.Get("Postern-Key"), payload)
	response.WriteHeader(w.answer(parseID(header.Get("Postern-Id")), sum, payload))
}

func (w *webhook) answer(id int, sum uint32, payload []byte) (status int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.forAll != 0:
		status = w.forAll
		w.refusals++
	case len(payload) == 0: // altered, which its checksum shows
		status = http.StatusOK
	default:
		if status = scriptedStatus(payload[0], w.failures[id]); status != http.StatusOK {
			if w.failures == nil {
				w.failures = map[int]int{}
			}
			w.failures[id]++
		}
	}
	w.requests = append(w.requests, check.Delivery{ID: id, Sum: sum, To: check.Webhook, At: w.now(), Succeeded: status == http.StatusOK})
	return status
}

// now is later than every request so far.
func (w *webhook) now() check.Moment {
	if n := len(w.requests); n > 0 {
		return max(check.Now(), w.requests[n-1].At+1)
	}
	return check.Now()
}

func scriptedStatus(s script, failures int) int {
	switch {
	case s == reject:
		return http.StatusBadRequest
	case s == forbidden:
		return http.StatusForbidden
	case s == notFound:
		return http.StatusNotFound
	case fails(s, failures):
		return http.StatusInternalServerError
	}
	return http.StatusOK
}

// answerAll gives every request that status from the moment that it returns. Zero ends that.
func (w *webhook) answerAll(status int) check.Moment {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.forAll, w.refusals = status, 0
	return w.now()
}

// refusedAny reports whether a request has had the status of answerAll.
func (w *webhook) refusedAny() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.refusals > 0
}

// refused reports whether a message's script has made a request fail.
func (w *webhook) refused(id int) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.failures[id] > 0
}

func (w *webhook) noteOutage(o check.Outage) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.outages = append(w.outages, o)
}

func (w *webhook) history() ([]check.Delivery, []check.Outage) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.requests, w.outages
}

func (w *webhook) close() {
	if w.server != nil {
		_ = w.server.Close()
	}
}
