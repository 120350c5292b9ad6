package subscriber

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/postern-outbox/postern/subscriber/internal/batchmap"
)

// Decoded is a message together with its decoded payload.
type Decoded[T any] struct {
	*Message
	Value T
}

// JSON makes a handler that decodes the payload into a T first. A payload that does
// not decode goes straight to the dead letters. Unknown fields are ignored, so that
// publishers can add some.
func JSON[T any](handle func(ctx context.Context, m Decoded[T]) error) Handler {
	return func(ctx context.Context, m *Message) error {
		decoded, err := decodeJSON[T](m)
		if err != nil {
			return err
		}
		return handle(ctx, decoded)
	}
}

// JSONBatch is [JSON] for a [BatchHandler]. handle gets the messages that decode.
func JSONBatch[T any](handle func(ctx context.Context, batch []Decoded[T]) []error) BatchHandler {
	return func(ctx context.Context, batch []*Message) []error {
		return batchmap.Handle(batch, func(m *Message) string { return m.Key }, decodeJSON[T],
			func(decoded []Decoded[T]) []error { return handle(ctx, decoded) })
	}
}

func decodeJSON[T any](m *Message) (Decoded[T], error) {
	decoded := Decoded[T]{Message: m}
	if err := json.Unmarshal(m.Payload, &decoded.Value); err != nil {
		return decoded, Reject(fmt.Errorf("decode the payload as JSON: %w", err))
	}
	return decoded, nil
}
