package tracing_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/broker/tracing"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
	"github.com/postern-outbox/postern/test/testenv"
	"github.com/postern-outbox/postern/test/testqueue"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// publishTraced publishes under a span of the application's, and returns that span.
func publishTraced(t *testing.T, o *testqueue.Outbox, messages ...outbox.Message) (*tracing.Tracer, *tracetest.SpanRecorder, trace.SpanContext) {
	recorder := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))
	tracer := tracing.New(tracing.Config{TracerProvider: provider})
	publisher, err := outbox.New(outbox.Config{Schema: o.Schema, Hooks: []outbox.Hook{tracer.Publish}})
	require.NoError(t, err)
	ctx, request := provider.Tracer("shop").Start(t.Context(), "checkout")
	_, err = publisher.Publish(ctx, o.Pool, messages...)
	require.NoError(t, err)
	return tracer, recorder, request.SpanContext()
}

func TestEachDeliveryContinuesThePublishersTrace(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	tracer, recorder, request := publishTraced(t, o, outbox.Message{Queue: "orders", ID: "a", Payload: []byte("12345")})
	var seen trace.SpanContext
	o.Drain(subscriber.Config{
		Queue: "orders", Retry: subscriber.Constant(time.Millisecond), Middleware: []subscriber.Middleware{tracer.Middleware},
		Handler: func(ctx context.Context, m *subscriber.Message) error {
			switch seen = trace.SpanContextFromContext(ctx); m.Attempt {
			case 1:
				return errors.New("bad \xff byte")
			case 2:
				panic("boom")
			}
			return nil
		},
	})

	spans := recorder.Ended()
	require.Len(t, spans, 4)
	create := spans[0]
	require.Equal(t, []any{"create orders", trace.SpanKindProducer, request}, []any{create.Name(), create.SpanKind(), create.Parent()})
	for i, status := range []sdktrace.Status{{Code: codes.Error, Description: "bad ? byte"}, {Code: codes.Error, Description: "the handler panicked"}, {}} {
		process, origin := spans[i+1], create.SpanContext().WithRemote(true)
		require.Equal(t, []any{"process orders", trace.SpanKindConsumer, status}, []any{process.Name(), process.SpanKind(), process.Status()})
		require.Equal(t, []any{origin, origin}, []any{process.Parent(), process.Links()[0].SpanContext})
	}
	require.Equal(t, spans[3].SpanContext(), seen)
	require.ElementsMatch(t, []attribute.KeyValue{
		attribute.String("messaging.system", "postern"), attribute.String("messaging.destination.name", "orders"),
		attribute.String("messaging.operation.name", "process"), attribute.String("messaging.operation.type", "process"),
		attribute.String("messaging.message.id", "a"), attribute.Int("messaging.message.body.size", 5),
	}, spans[3].Attributes())
}

func TestABatchLinksToEachOrigin(t *testing.T) {
	t.Parallel()
	const foreign = "0af7651916cd43dd8448eb211c80319c"
	o := testqueue.New(t)
	tracer, recorder, request := publishTraced(t, o,
		outbox.Message{Queue: "orders"},
		outbox.Message{Queue: "orders", Headers: map[string]string{"Traceparent": "00-" + foreign + "-b7ad6b7169203331-01"}})
	o.Exec(`SELECT @schema@.publish('orders', '', headers => '{"traceparent": "nonsense"}')`)
	o.Drain(subscriber.Config{Queue: "orders", BatchHandler: tracer.Batch(func(context.Context, []*subscriber.Message) []error { return nil })})

	spans := recorder.Ended()
	require.Len(t, spans, 2)
	var traces []string
	for _, link := range spans[1].Links() {
		traces = append(traces, link.SpanContext.TraceID().String())
	}
	require.Equal(t, []string{request.TraceID().String(), foreign}, traces)
	require.Contains(t, spans[1].Attributes(), attribute.Int("messaging.batch.message_count", 3))
	require.Equal(t, codes.Unset, spans[1].Status().Code)
}

func Example() {
	pool, cleanup := testenv.ExamplePool()
	defer cleanup()
	provider := sdktrace.NewTracerProvider()
	tracer := tracing.New(tracing.Config{TracerProvider: provider})

	publisher, err := outbox.New(outbox.Config{Hooks: []outbox.Hook{tracer.Publish}})
	if err != nil {
		log.Panic(err)
	}
	ctx, checkout := provider.Tracer("shop").Start(context.Background(), "checkout")
	if _, err := publisher.Publish(ctx, pool, outbox.Message{Queue: "orders"}); err != nil {
		log.Panic(err)
	}
	checkout.End()

	b, err := broker.New(pool, broker.Config{})
	if err != nil {
		log.Panic(err)
	}
	err = b.Subscribe(context.Background(), subscriber.Config{
		Queue: "orders", Drain: true, Middleware: []subscriber.Middleware{tracer.Middleware},
		Handler: func(ctx context.Context, _ *subscriber.Message) error {
			fmt.Println("same trace:", trace.SpanContextFromContext(ctx).TraceID() == checkout.SpanContext().TraceID())
			return nil
		},
	})
	if err != nil {
		log.Panic(err)
	}
	// Output: same trace: true
}
