package outbox

import (
	"context"
	"encoding/json"
	"fmt"
)

// JSONQueue is a queue whose payloads are values of T, as JSON. subscriber.JSON
// is the other side.
type JSONQueue[T any] struct {
	Name string
	// Key and Subject, if set, give a value's ordering key and subject.
	Key, Subject func(T) string
}

// Message encodes value. Use it to set more of the message before it is published.
func (q JSONQueue[T]) Message(value T) (Message, error) {
	payload, err := json.Marshal(value)
	if err != nil {
		return Message{}, fmt.Errorf("encode the payload as JSON: %w", err)
	}
	m := Message{Queue: q.Name, Payload: payload}
	if q.Key != nil {
		m.Key = q.Key(value)
	}
	if q.Subject != nil {
		m.Subject = q.Subject(value)
	}
	return m, nil
}

// Publish is [Publisher.Publish] for values.
func (q JSONQueue[T]) Publish(ctx context.Context, p Sender, tx Querier, values ...T) ([]Receipt, error) {
	msgs, err := q.messages(values)
	if err != nil {
		return nil, err
	}
	return p.Publish(ctx, tx, msgs...)
}

// PublishSQL is [Publisher.PublishSQL] for values.
func (q JSONQueue[T]) PublishSQL(ctx context.Context, p Sender, tx SQLQuerier, values ...T) ([]Receipt, error) {
	msgs, err := q.messages(values)
	if err != nil {
		return nil, err
	}
	return p.PublishSQL(ctx, tx, msgs...)
}

func (q JSONQueue[T]) messages(values []T) (msgs []Message, err error) {
	msgs = make([]Message, len(values))
	for i, value := range values {
		if msgs[i], err = q.Message(value); err != nil {
			return nil, &MessageError{Index: i, Err: err}
		}
	}
	return msgs, nil
}
