package dashboard

import (
	"bytes"
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/broker/doctor"
	"github.com/postern-outbox/postern/outbox"
)

const (
	deadPageSize    = 25
	maxShownPayload = 64 << 10
)

// api serves the page's own requests. It is no interface for other programs.
func (d *dashboard) api() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /api/overview", d.overview)
	mux.Handle("GET /api/{outbox}/queues", endpoint(d, 5*time.Second, (*watched).queues))
	mux.Handle("GET /api/{outbox}/doctor", endpoint(d, time.Minute, (*watched).diagnose))
	mux.Handle("GET /api/{outbox}/dead", endpoint(d, time.Minute, (*watched).listDead))
	mux.Handle("GET /api/{outbox}/letter", endpoint(d, time.Minute, (*watched).readDead))
	mux.Handle("POST /api/{outbox}/redrive", endpoint(d, time.Hour, (*watched).redrive))
	mux.Handle("POST /api/{outbox}/pause", endpoint(d, time.Minute, (*watched).pause))
	mux.Handle("POST /api/{outbox}/resume", endpoint(d, time.Minute, (*watched).resume))
	return mux
}

// endpoint gives serve the outbox that the path names, and the selection in the query.
func endpoint[T any](d *dashboard, timeout time.Duration, serve func(*watched, context.Context, broker.DeadFilter) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		i, err := strconv.Atoi(r.PathValue("outbox"))
		if err != nil || i < 0 || i >= len(d.outboxes) {
			fail(w, http.StatusNotFound, "there is no such outbox")
			return
		}
		// URL.Query drops what does not parse, which would widen a redrive.
		query, err := url.ParseQuery(r.URL.RawQuery)
		if err != nil {
			fail(w, http.StatusBadRequest, "the query does not parse: "+err.Error())
			return
		}
		ctx, cancel := context.WithTimeout(r.Context(), timeout)
		defer cancel()
		o := d.outboxes[i]
		result, err := serve(o, ctx, broker.DeadFilter{Queue: query.Get("queue"), IDs: query["id"], ErrorContains: query.Get("error"), After: query.Get("after")})
		if r.Method == http.MethodPost {
			o.status.Expire()
			o.findings.Expire()
		}
		switch {
		case errors.Is(err, outbox.ErrInvalid):
			fail(w, http.StatusBadRequest, err.Error())
		case errors.Is(err, errGone):
			fail(w, http.StatusNotFound, err.Error())
		case err != nil:
			fail(w, http.StatusServiceUnavailable, err.Error())
		default:
			reply(w, http.StatusOK, result)
		}
	}
}

func reply(w http.ResponseWriter, code int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(body) // fails only if the client has gone
}

func fail(w http.ResponseWriter, code int, message string) {
	reply(w, code, map[string]string{"error": message})
}

// overview asks no database, so routes stay in view through an outage.
func (d *dashboard) overview(w http.ResponseWriter, _ *http.Request) {
	body := struct {
		Outboxes []string `json:"outboxes"`
		Routes   []Route  `json:"routes"`
		ReadOnly bool     `json:"read_only"`
	}{Outboxes: []string{}, Routes: []Route{}, ReadOnly: d.ReadOnly}
	for _, o := range d.Outboxes {
		body.Outboxes = append(body.Outboxes, o.Name)
	}
	if d.Routes != nil {
		body.Routes = append(body.Routes, d.Routes()...)
	}
	reply(w, http.StatusOK, body)
}

func (o *watched) queues(ctx context.Context, _ broker.DeadFilter) (shownStatus, error) {
	status, err := o.status.Get(ctx)
	return showStatus(status), err
}

func (o *watched) diagnose(ctx context.Context, _ broker.DeadFilter) ([]doctor.Finding, error) {
	findings, err := o.findings.Get(ctx)
	return append([]doctor.Finding{}, findings...), err
}

type deadPage struct {
	Letters []listedLetter `json:"letters"`
	More    bool           `json:"more"`
}

func (o *watched) listDead(ctx context.Context, filter broker.DeadFilter) (deadPage, error) {
	page := deadPage{Letters: []listedLetter{}}
	for letter, err := range o.broker.ListDead(ctx, filter) {
		if page.More = len(page.Letters) == deadPageSize; page.More || err != nil {
			return page, err
		}
		page.Letters = append(page.Letters, listLetter(letter))
	}
	return page, nil
}

var errGone = errors.New("the dead letter has been redriven or purged")

type shownPayload struct {
	Text string `json:"text"`
	// Form says how Text stands for the bytes.
	Form string `json:"form"`
	Cut  bool   `json:"cut"`
}

// readDead returns the first match's payload. Ids can repeat, so the page sends the cursor before it too.
func (o *watched) readDead(ctx context.Context, filter broker.DeadFilter) (shownPayload, error) {
	for letter, err := range o.broker.ReadDead(ctx, filter) {
		return show(letter.Payload), err
	}
	return shownPayload{}, errGone
}

func show(payload []byte) shownPayload {
	head := payload[:min(len(payload), maxShownPayload)]
	cut := len(head) < len(payload)
	var indented bytes.Buffer
	switch {
	case !utf8.Valid(payload) || bytes.IndexByte(payload, 0) >= 0:
		return shownPayload{hex.Dump(head), "hexadecimal", cut}
	// Indentation grows with the square of the nesting.
	case !cut && bytes.Count(head, []byte("["))+bytes.Count(head, []byte("{")) < 1000 && json.Indent(&indented, head, "", "  ") == nil:
		return shownPayload{indented.String(), "JSON, indented", false}
	}
	return shownPayload{strings.ToValidUTF8(string(head), ""), "text", cut}
}

func (o *watched) redrive(ctx context.Context, filter broker.DeadFilter) (int64, error) {
	return o.broker.Redrive(ctx, filter)
}

func (o *watched) pause(ctx context.Context, filter broker.DeadFilter) (struct{}, error) {
	return struct{}{}, o.broker.Pause(ctx, filter.Queue)
}

func (o *watched) resume(ctx context.Context, filter broker.DeadFilter) (struct{}, error) {
	return struct{}{}, o.broker.Resume(ctx, filter.Queue)
}
