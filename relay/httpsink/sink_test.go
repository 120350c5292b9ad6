package httpsink_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/loopback"
	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/httpsink"
	"github.com/postern-outbox/postern/relay/internal/sinkenv"
	"github.com/postern-outbox/postern/relay/sinktest"
	"github.com/postern-outbox/postern/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var open = sinkenv.Opener(httpsink.ParseURL, httpsink.New)

func serve(t *testing.T, handler http.HandlerFunc) *httptest.Server {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server
}

func body(r *http.Request) string {
	data, _ := io.ReadAll(r.Body)
	return string(data)
}

func TestContract(t *testing.T) {
	port, err := loopback.FreePort()
	require.NoError(t, err)
	address := loopback.Addr(port)
	var full atomic.Bool
	var mu sync.Mutex
	var received []relay.Message
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m := relay.Message{ID: r.Header.Get("Postern-Id"), Key: r.Header.Get("Postern-Key"), Payload: []byte(body(r)), Headers: map[string]string{}}
		for name := range r.Header {
			m.Headers[name] = r.Header.Get(name)
		}
		assert.Equal(t, []string{http.MethodPost, address, "/hook?a=b", m.ID}, []string{r.Method, r.Host, r.RequestURI, m.Headers["Idempotency-Key"]})
		if m.Headers["Spoiled"] != "" {
			w.WriteHeader(http.StatusUnprocessableEntity)
			return
		}
		if m.Headers["Refused"] != "" {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		if full.Load() {
			w.WriteHeader(http.StatusInsufficientStorage)
			return
		}
		m.Position = m.Headers["Postern-Position"]
		mu.Lock()
		defer mu.Unlock()
		received = append(received, m)
	})
	var server *httptest.Server
	start := func(t *testing.T) {
		listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", address)
		require.NoError(t, err)
		server = &httptest.Server{Listener: listener, Config: &http.Server{Handler: handler, ReadHeaderTimeout: time.Minute}}
		server.Start()
	}
	start(t)
	defer func() { server.Close() }()
	sinktest.Run(t, sinktest.Destination{
		Open: func(t *testing.T) relay.Sink { return open(t, "http://"+address+"/hook?a=b") },
		Read: func(*testing.T) []relay.Message {
			mu.Lock()
			defer mu.Unlock()
			return slices.Clone(received)
		},
		Stop: func(*testing.T) { server.Close() }, Start: start,
		Spoil:  func(m *relay.Message) { m.Headers["Spoiled"] = "yes" },
		Refuse: func(m *relay.Message) { m.Headers["Refused"] = "yes" },
		Fill: func(*testing.T) func() {
			full.Store(true)
			return func() { full.Store(false) }
		},
		Unwritable: map[string]func(*testing.T) relay.Sink{
			"no TLS":   func(t *testing.T) relay.Sink { return open(t, "https://"+address) },
			"no token": func(t *testing.T) relay.Sink { return open(t, "http://"+address+"#token_file="+t.TempDir()+"/missing") },
		},
		TellsApart: true,
		OpenAt:     func(t *testing.T, address string) relay.Sink { return open(t, "http://"+address) },
	})
}

func TestStatuses(t *testing.T) {
	server := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if !assert.NotEqual(t, "/page", r.URL.Path, "a redirect was followed") {
			return
		}
		code, retryAfter, _ := strings.Cut(body(r), " ")
		status, _ := strconv.Atoi(code)
		w.Header().Set("Location", "/page")
		w.Header().Set("Retry-After", retryAfter)
		w.WriteHeader(status)
		_, _ = fmt.Fprint(w, "no total in ", r.RequestURI, " ", r.Header.Get("Authorization"), "\x1b[2J")
	})
	sink := open(t, server.URL+"/hooks/hunter2a?key=hunter2b#token=hunter2c")
	for want, answers := range map[string][]string{
		"stored":      {"200", "202", "204"},
		"rejected":    {"400", "413", "422"},
		"unavailable": {"429", "503 5", "403 5"},
		"failed":      {"301", "302", "303", "307", "308", "401", "402", "403", "404", "405", "407", "409", "410", "414", "500", "502", "503", "504"},
	} {
		for _, answer := range answers {
			text := sinkenv.Write(t, sink, want, sinkenv.Message("s", "", answer))
			assert.NotRegexp(t, "hunter2|\x1b", text)
			assert.Equal(t, want == "rejected", strings.Contains(text, "no total"), text)
		}
	}
	for value, want := range map[string]time.Duration{
		"120": 2 * time.Minute, "99999999999999999999": time.Hour, "-5": 0, "soon": 0,
		time.Now().Add(30 * time.Minute).UTC().Format(http.TimeFormat): 30 * time.Minute,
	} {
		unavailable, ok := errors.AsType[*relay.UnavailableError](sink.Write(t.Context(), []relay.Message{sinkenv.Message("s", "", "429 "+value)})[0])
		require.True(t, ok)
		assert.InDelta(t, want.Seconds(), unavailable.RetryAfter.Seconds(), want.Seconds()/20, value)
	}
	server.Close()
	assert.NotContains(t, sinkenv.Write(t, sink, "unavailable", sinkenv.Message("s", "", "200")), "hunter2")
}

func TestOneMessageBreaksTheWebhook(t *testing.T) {
	server := serve(t, func(w http.ResponseWriter, r *http.Request) {
		switch body(r) {
		case "error":
			w.WriteHeader(http.StatusInternalServerError)
		case "crash":
			panic(http.ErrAbortHandler)
		case "hang":
			<-r.Context().Done()
		case "behind":
			t.Error("a message overtook an earlier one of its key")
		}
	})
	for _, payload := range []string{"error", "crash", "hang"} {
		sinkenv.Write(t, open(t, server.URL+"#timeout=2s"), "failed skipped stored",
			sinkenv.Message("s", "k", payload), sinkenv.Message("s", "k", "behind"), sinkenv.Message("s", "", "fine"))
	}
}

func TestNothingMoreIsSentAfterTooManyRequests(t *testing.T) {
	var requests atomic.Int32
	server := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		requests.Add(1)
		w.WriteHeader(http.StatusTooManyRequests)
	})
	sinkenv.Write(t, open(t, server.URL+"#concurrency=1"), strings.Repeat("unavailable ", 20), slices.Repeat([]relay.Message{sinkenv.Message("s", "", "")}, 20)...)
	assert.EqualValues(t, 1, requests.Load())
}

func TestConcurrencyIsBoundedAndConnectionsAreReused(t *testing.T) {
	const limit = 4
	var active, arrived atomic.Int32
	var clients sync.Map
	full := make(chan struct{})
	server := serve(t, func(w http.ResponseWriter, r *http.Request) {
		assert.LessOrEqual(t, int(active.Add(1)), limit)
		defer active.Add(-1)
		clients.Store(r.RemoteAddr, true)
		if arrived.Add(1) == limit {
			close(full)
		}
		<-full
		_, _ = fmt.Fprint(w, "thanks")
	})
	sink := open(t, fmt.Sprint(server.URL, "#concurrency=", limit))
	batch := slices.Repeat([]relay.Message{sinkenv.Message("s", "", "")}, 100)
	var writers sync.WaitGroup
	for range 3 {
		writers.Go(func() { assert.NoError(t, errors.Join(sink.Write(t.Context(), batch)...)) })
	}
	writers.Wait()
	connections := 0
	for range clients.Range {
		connections++
	}
	assert.LessOrEqual(t, connections, 3*limit)
}

func TestASlowLinkTimesOutAndTakesLess(t *testing.T) {
	server := serve(t, func(_ http.ResponseWriter, r *http.Request) { body(r) })
	sink := open(t, "http://"+sinkenv.SlowLink(t, server.Listener.Addr().String(), 100<<10)+"#timeout=2s")
	sinkenv.TimesOut(t, sink, sinkenv.Bulk("s", 2, 1<<20)...)
	sinkenv.Write(t, sink, "stored", sinkenv.Bulk("s", 1, 100)...)
}

func TestWarnings(t *testing.T) {
	for url, want := range map[string]string{
		"https://h/?signing_secret=hunter2":            "#signing_secret=...",
		"https://h/?a=1&token=hunter2&concurrency=2":   "has concurrency, token,",
		"https://h/?header.X-Key=hunter2#timeout=1s":   "has header.X-Key,",
		"https://h/?token_file=/hunter2":               "has token_file,",
		"https://h/?timeout=5s":                        "has timeout,",
		"https://h/hunter2/{header.tenant}":            "{header.tenant}, which is posted as it stands",
		"https://h/hunter2?k={key}":                    "{key}",
		"https://h/hunter2/%7Bsubject%7D":              "{subject}",
		"https://h/{hunter2}?token=hunter2&timeout=30": "",
		"https://h/#concurrency=2&header.A={id}":       "",
	} {
		config, err := httpsink.ParseURL(url)
		require.NoError(t, err, url)
		sink, err := httpsink.New(config)
		require.NoError(t, err, url)
		text := strings.Join(sink.Warnings(), "\n")
		assert.Contains(t, text, want, url)
		assert.Equal(t, want == "", text == "", url)
		assert.NotContains(t, text, "hunter2")
	}
}

func TestBadURLs(t *testing.T) {
	sinkenv.Refuses(t, httpsink.ParseURL, httpsink.New, map[string]string{
		"https://h/hunter2#concurency=2":        `did you mean "concurrency"`,
		"https://h/#signing_secret=hunter2":     "whsec_",
		"https://u:hunter2@h/#token=hunter2":    "keep one",
		"https://h/#header.X-Key=hunter2%0D%0A": "X-Key",
		"http://h/hunter2#tls=true":             "https://",
		"https:///hunter2":                      "no host",
	})
}
