package dashboard_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/broker/dashboard"
	"github.com/postern-outbox/postern/test/testenv"
	"github.com/postern-outbox/postern/test/testqueue"
)

// browser is a headless Chromium.
type browser struct {
	t   *testing.T
	ctx context.Context
}

func startBrowser(t *testing.T) browser {
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(testenv.Need(t, "chromium")), chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true), chromedp.WindowSize(1280, 1000))
	if os.Geteuid() == 0 {
		options = append(options, chromedp.NoSandbox)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	return browser{t, ctx}
}

// open mounts the handler under a path, as an application would, and goes there.
func (b browser) open(t *testing.T, handler http.Handler) browser {
	mux := http.NewServeMux()
	mux.Handle("/admin/postern/", http.StripPrefix("/admin/postern", handler))
	server := httptest.NewServer(mux)
	b.t = t
	t.Cleanup(func() {
		b.do(chromedp.Navigate("about:blank"))
		server.Close()
	})
	b.do(chromedp.Navigate(server.URL + "/admin/postern"))
	return b
}

func (b browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	require.NoError(b.t, chromedp.Do(b.ctx, steps...))
}

// until waits for a JavaScript expression to be true.
func (b browser) until(format string, args ...any) {
	b.t.Helper()
	expression := fmt.Sprintf(format, args...)
	for deadline := time.Now().Add(testqueue.Patience); ; time.Sleep(50 * time.Millisecond) {
		holds, err := chromedp.Run(b.ctx, chromedp.Evaluate[bool]("Boolean("+expression+")"))
		require.NoError(b.t, err)
		if holds {
			return
		}
		if time.Now().After(deadline) {
			page, _ := chromedp.Run(b.ctx, chromedp.Evaluate[string]("document.body.innerText"))
			b.t.Fatalf("never true: %s\n%s", expression, page)
		}
	}
}

func (b browser) shows(selector, text string) {
	b.t.Helper()
	b.until(`[...document.querySelectorAll(%q)].some(e => e.checkVisibility() && e.innerText.includes(%q))`, selector, text)
}

func (b browser) counts(selector string, n int) {
	b.t.Helper()
	b.until(`[...document.querySelectorAll(%q)].filter(e => e.checkVisibility()).length === %d`, selector, n)
}

func (b browser) click(selector string) {
	b.t.Helper()
	b.do(chromedp.Click(chromedp.CSS(selector)))
}

func (b browser) enter(selector, text string) {
	b.t.Helper()
	b.do(chromedp.SendKeys(chromedp.CSS(selector), text+"\r"))
}

func TestInABrowser(t *testing.T) {
	t.Parallel()
	chromium := startBrowser(t)

	t.Run("queues, routes and findings are live", func(t *testing.T) {
		o := testqueue.New(t)
		var delivered atomic.Int64
		b := chromium.open(t, handlerFor(t, o, dashboard.Config{Routes: func() []dashboard.Route {
			return []dashboard.Route{{Name: "out", State: "running", Delivered: delivered.Add(1000)}, {Name: "hooks", State: "waiting", Reason: "connection refused"}}
		}}))
		b.shows("#queues", "Every queue is empty")
		b.shows("#routes [data-key=hooks]", "connection refused")
		o.Fill("orders", 1234, 0)
		b.shows("#queues [data-label=Ready]", "1,234")
		b.until(`document.querySelector("#age-chart polyline")?.points.length > 1 && document.querySelector("#backlog-chart polyline")`)
		b.until(`/^[1-9].*\/s$/.test(document.querySelector("[data-key=out] [data-label=Rate]").innerText)`)

		b.click("#queues .pause")
		b.shows("#queues .tag", "paused")
		require.True(t, o.Queue("orders").Paused)
		b.shows("#doctor li", "resume orders")
		b.click("#queues .resume")
		b.counts("#queues .tag", 0)
		require.False(t, o.Queue("orders").Paused)

		o.Publish("hooks", "", "a")
		o.Postpone("hooks", "500: <b>broken</b>", time.Hour)
		o.Age("hooks", 2*time.Hour)
		b.shows("#queues [data-key=hooks]", "500: <b>broken</b>")
		b.shows("#queues [data-key=hooks] [data-label=Oldest]", "2")

		o.Pool.Close()
		b.shows("#trouble", "out of date")
		b.shows("#routes", "running")
	})

	t.Run("dead letters are browsed, read as text and redriven", func(t *testing.T) {
		o := testqueue.New(t)
		const markup = `<img src=x id=injected>`
		o.Exec(`SELECT @schema@.publish($1::text, $1::text, id => $1::text, key => $1::text, headers => jsonb_build_object($1::text, $1::text))`, markup)
		o.Reject(markup, markup)
		o.Fill("orders", 30, 0)
		o.Reject("orders", "timeout")
		o.Publish("orders", "", "other")
		o.Reject("orders", "refused")
		b := chromium.open(t, handlerFor(t, o, dashboard.Config{}))

		b.counts("#dead tbody tr", 25)
		b.click("#dead-more")
		b.counts("#dead tbody tr", 32)
		b.shows("#doctor li", markup)
		b.click("#dead tbody tr:first-child button")
		b.shows("#payload", markup)
		b.shows("#letter dd", markup+": "+markup)
		b.until(`!document.querySelector("#injected")`)
		b.click("#redrive-one")
		b.shows("#toast", "Redrove 1 dead letter.")
		require.Equal(t, []string{markup}, o.ReceiveIDs(markup))

		b.enter("#dead-error", "REFUSED")
		b.counts("#dead tbody tr", 1)
		b.click("#redrive-all")
		b.shows("#question", "REFUSED")
		b.click("#confirmed")
		b.shows("#dead", "No dead letters match")
		o.Await("orders", func(q broker.QueueStatus) bool { return q.Ready.N == 1 && q.Dead.N == 30 })

		b.do(chromedp.EmulateViewport(360, 800))
		b.until(`innerWidth === 360 && document.documentElement.scrollWidth <= innerWidth`)
		b.do(chromedp.EmulateViewport(1280, 1000))
		b.until(`performance.getEntriesByType("resource").every(r => r.name.startsWith(location.href))`)
	})

	t.Run("a token opens a read-only view of two outboxes", func(t *testing.T) {
		first, second := testqueue.New(t), testqueue.New(t)
		first.Publish("in first", "", "a")
		second.Publish("in second", "", "b")
		b := chromium.open(t, handlerFor(t, second, dashboard.Config{
			Token: token, ReadOnly: true, Outboxes: []dashboard.Outbox{{Name: "first", Pool: first.Pool, Schema: first.Schema}},
		}))
		b.enter("#token", "wrong")
		b.shows("#login", "not the token")
		b.enter("#token", token)
		b.shows("#queues", "in first")
		b.shows("header", "read-only")
		b.counts(".changes", 0)
		b.do(chromedp.SendKeys(chromedp.CSS("#outbox"), "s"))
		b.shows("#queues", "in second")
		b.counts("#queues tbody tr", 1)
	})
}
