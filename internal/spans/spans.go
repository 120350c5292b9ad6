// Package spans holds what Postern's spans have in common: OpenTelemetry's
// messaging conventions, and the trace context in a message's headers.
package spans

import (
	"context"
	"maps"
	"slices"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.37.0"
	"go.opentelemetry.io/otel/trace"
)

// Operation is a messaging operation, which gives a span its name and kind.
type Operation struct {
	name string
	kind trace.SpanKind
}

// The operations that Postern performs.
var (
	Create  = Operation{"create", trace.SpanKindProducer}
	Process = Operation{"process", trace.SpanKindConsumer}
	Send    = Operation{"send", trace.SpanKindClient}
)

// Tracer starts spans.
type Tracer struct {
	tracer     trace.Tracer
	propagator propagation.TextMapPropagator
}

// New takes nil for the global provider, and for W3C trace context and baggage.
// The global propagator is no default, because unless it is set it carries nothing.
func New(provider trace.TracerProvider, propagator propagation.TextMapPropagator) Tracer {
	if provider == nil {
		provider = otel.GetTracerProvider()
	}
	if propagator == nil {
		propagator = propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{})
	}
	return Tracer{provider.Tracer("github.com/postern-outbox/postern", trace.WithSchemaURL(semconv.SchemaURL)), propagator}
}

// Inject writes ctx's trace context into headers.
func (t Tracer) Inject(ctx context.Context, headers map[string]string) {
	t.propagator.Inject(ctx, carrier(headers))
}

// Origin returns the span in which a message was created. It is invalid if the headers name none.
func (t Tracer) Origin(headers map[string]string) trace.SpanContext {
	return trace.SpanContextFromContext(t.propagator.Extract(context.Background(), carrier(headers)))
}

// Start starts the span of an operation on one message, in the trace that its headers name, if any.
func (t Tracer) Start(ctx context.Context, op Operation, destination, id string, size int, headers map[string]string) (context.Context, trace.Span) {
	return t.start(t.propagator.Extract(ctx, carrier(headers)), op, destination, []trace.SpanContext{t.Origin(headers)},
		semconv.MessagingMessageID(id), semconv.MessagingMessageBodySize(size))
}

// StartBatch starts the span of an operation on several messages, linked to the origin of each.
func (t Tracer) StartBatch(ctx context.Context, op Operation, destination string, origins []trace.SpanContext) (context.Context, trace.Span) {
	return t.start(ctx, op, destination, origins, semconv.MessagingBatchMessageCount(len(origins)))
}

func (t Tracer) start(ctx context.Context, op Operation, destination string, origins []trace.SpanContext, attributes ...attribute.KeyValue) (context.Context, trace.Span) {
	var links []trace.Link
	for _, origin := range origins {
		if origin.IsValid() {
			links = append(links, trace.Link{SpanContext: origin})
		}
	}
	return t.tracer.Start(ctx, op.name+" "+destination, trace.WithSpanKind(op.kind), trace.WithLinks(links...), trace.WithAttributes(append(attributes,
		semconv.MessagingSystemKey.String("postern"), semconv.MessagingDestinationName(destination),
		semconv.MessagingOperationName(op.name), semconv.MessagingOperationTypeKey.String(op.name))...))
}

// Fail marks the span with the first of errs that is not nil.
func Fail(span trace.Span, errs ...error) {
	if i := slices.IndexFunc(errs, func(err error) bool { return err != nil }); i >= 0 && span.IsRecording() {
		text := errs[i].Error()
		// Invalid UTF-8 would fail the export of every span sent with this one.
		span.SetStatus(codes.Error, strings.ToValidUTF8(text[:min(len(text), 1024)], "?"))
		span.SetAttributes(semconv.ErrorTypeOther)
	}
}

// carrier reads a header in any case, as other brokers' clients write "Traceparent".
type carrier map[string]string

func (c carrier) Set(name, value string) { c[name] = value }

func (c carrier) Keys() []string { return slices.Collect(maps.Keys(c)) }

func (c carrier) Get(name string) string {
	if value, ok := c[name]; ok {
		return value
	}
	for other, value := range c {
		if strings.EqualFold(other, name) {
			return value
		}
	}
	return ""
}
