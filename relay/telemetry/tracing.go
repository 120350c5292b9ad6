package telemetry

import (
	"context"

	"go.opentelemetry.io/otel/trace"

	"github.com/postern-outbox/postern/broker/tracing"
	"github.com/postern-outbox/postern/internal/spans"
	"github.com/postern-outbox/postern/relay"
)

// TraceSink records a "send" span for each batch that is written to sink, and a
// "process" span in the trace of each message that has one. name stands for the
// sink in the spans.
//
// Headers pass unchanged, as the messaging conventions ask of an intermediary, so
// whoever reads the destination continues the publisher's trace.
func TraceSink(name string, sink relay.Sink, cfg tracing.Config) relay.Sink {
	return tracedSink{sink, name, spans.New(cfg.TracerProvider, cfg.Propagator)}
}

type tracedSink struct {
	relay.Sink
	name   string
	tracer spans.Tracer
}

func (s tracedSink) Write(ctx context.Context, batch []relay.Message) []error {
	origins, hops := make([]trace.SpanContext, len(batch)), map[int]trace.Span{}
	for i, m := range batch {
		if origins[i] = s.tracer.Origin(m.Headers); origins[i].IsValid() {
			_, hops[i] = s.tracer.Start(ctx, spans.Process, m.Origin, m.ID, len(m.Payload), m.Headers)
		}
	}
	ctx, send := s.tracer.StartBatch(ctx, spans.Send, s.name, origins)
	defer send.End()
	outcomes := s.Sink.Write(ctx, batch)
	spans.Fail(send, outcomes...)
	for i, hop := range hops {
		if i < len(outcomes) {
			spans.Fail(hop, outcomes[i])
		}
		hop.End()
	}
	return outcomes
}
