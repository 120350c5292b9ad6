package natsconn

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// The server's error codes that may concern one message alone. All the others
// concern the stream, the account or the cluster.
const (
	CodeTooLarge       = 10054
	CodeOtherStream    = 10060
	CodeStoreFailed    = 10077
	CodeHeaderTooLarge = 10097
)

// ProvesStored reports whether an acknowledgement that holds no error proves
// that the stream has the message.
func ProvesStored(ack jetstream.PubAck) bool {
	return ack.Stream != "" && ack.Sequence > 0
}

// Store publishes one message, and returns its sequence once a stream has it.
func (c *Conn) Store(ctx context.Context, msg *nats.Msg) (uint64, error) {
	ack, err := c.JetStream.PublishMsg(ctx, msg)
	if err != nil {
		return 0, err
	}
	if !ProvesStored(*ack) {
		return 0, fmt.Errorf("stream %s acknowledged the message without storing it", ack.Stream)
	}
	return ack.Sequence, nil
}

// NoRoomForHeaders reports whether [Conn.Store] failed in a way that fewer
// headers may mend.
func NoRoomForHeaders(err error) bool {
	refusal, ok := errors.AsType[*jetstream.APIError](err)
	return ok && refusal.ErrorCode == CodeHeaderTooLarge || errors.Is(err, nats.ErrMaxPayload)
}
