// Package tracing carries OpenTelemetry's trace context from the publishing
// transaction to the handler, in the message's headers, and records spans by the
// messaging conventions. Spans hold a message's queue, id and size, and never
// its key or payload.
package tracing

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/postern-outbox/postern/internal/spans"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
)

// Config holds a tracer's settings. The zero value works.
type Config struct {
	// TracerProvider is the global one by default.
	TracerProvider trace.TracerProvider
	// Propagator is W3C trace context and baggage by default.
	Propagator propagation.TextMapPropagator
}

// Tracer is safe for concurrent use.
type Tracer struct{ spans spans.Tracer }

// New returns a tracer.
func New(cfg Config) *Tracer { return &Tracer{spans.New(cfg.TracerProvider, cfg.Propagator)} }

// Publish is an [outbox.Hook]. It records a "create" span under the caller's, and
// names it in the headers. A message that already has a trace context keeps it.
func (t *Tracer) Publish(ctx context.Context, m *outbox.Message) error {
	if t.spans.Origin(m.Headers).IsValid() {
		return nil
	}
	ctx, span := t.spans.Start(ctx, spans.Create, m.Queue, m.ID, len(m.Payload), nil)
	defer span.End()
	if m.Headers == nil {
		m.Headers = map[string]string{}
	}
	t.spans.Inject(ctx, m.Headers)
	return nil
}

// errPanicked stays a span's error unless the handler returns.
var errPanicked = errors.New("the handler panicked")

// Middleware is a [subscriber.Middleware]. It runs each delivery in a "process"
// span, which is a child of the message's "create" span and linked to it.
func (t *Tracer) Middleware(next subscriber.Handler) subscriber.Handler {
	return func(ctx context.Context, m *subscriber.Message) (err error) {
		ctx, span := t.spans.Start(ctx, spans.Process, m.Queue, m.ID, len(m.Payload), m.Headers)
		defer span.End()
		defer func() { spans.Fail(span, err) }()
		err = errPanicked
		return next(ctx, m)
	}
}

// Batch runs each batch in one "process" span, linked to its messages' "create" spans.
func (t *Tracer) Batch(next subscriber.BatchHandler) subscriber.BatchHandler {
	return func(ctx context.Context, batch []*subscriber.Message) (errs []error) {
		var queue string
		origins := make([]trace.SpanContext, len(batch))
		for i, m := range batch {
			queue, origins[i] = m.Queue, t.spans.Origin(m.Headers)
		}
		ctx, span := t.spans.StartBatch(ctx, spans.Process, queue, origins)
		defer span.End()
		defer func() { spans.Fail(span, errs...) }()
		errs = []error{errPanicked}
		return next(ctx, batch)
	}
}
