package natsconn

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"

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

	codeIDInUse = 10158
)

var (
	// ErrNotAck stands for a reply that is not JetStream's. A plain subscriber to
	// the same subject may answer too.
	ErrNotAck = errors.New("the reply is not JetStream's")
	// ErrNoResponder says that nothing listens to the subject.
	ErrNoResponder = errors.New("no stream answers")
	// ErrIDInUse says that the stream knows the message's id and does not have
	// the message. It may be on its way to the replicas, or have been refused.
	ErrIDInUse = errors.New("the stream has seen the message's id, but has not stored the message")

	// errNoSequence is how nats-server 2.10 says so: as a duplicate of sequence 0.
	errNoSequence = fmt.Errorf("%w", ErrIDInUse)
)

// RefusalError is a stream's refusal of a message.
type RefusalError struct {
	Stream, Reason string
	Code           jetstream.ErrorCode
}

func (e *RefusalError) Error() string {
	return fmt.Sprintf("stream %s refused the message: %s", e.Stream, e.Reason)
}

// ReadAck reads the reply to a publish. It returns no error only if the reply
// proves that the stream has stored a message with this one's id: by naming its
// sequence. The stream's name is filled in for a duplicate.
func ReadAck(reply *nats.Msg) (jetstream.PubAck, error) {
	if sequence := usualAck(reply.Data); sequence > 0 {
		return jetstream.PubAck{Sequence: sequence}, nil
	}
	if noResponder(reply) {
		return jetstream.PubAck{}, ErrNoResponder
	}
	var ack struct {
		jetstream.PubAck
		Error *jetstream.APIError `json:"error"`
	}
	err := json.Unmarshal(reply.Data, &ack)
	switch {
	case err != nil:
		err = ErrNotAck
	case ack.Error != nil && ack.Error.ErrorCode == codeIDInUse:
		err = ErrIDInUse
	case ack.Error != nil && ack.Error.ErrorCode != 0:
		err = &RefusalError{Stream: ack.Stream, Reason: ack.Error.Description, Code: ack.Error.ErrorCode}
	case ack.Error != nil, ack.Stream == "", ack.Sequence == 0 && !ack.Duplicate:
		err = ErrNotAck
	case ack.Sequence == 0:
		err = errNoSequence
	}
	return ack.PubAck, err
}

// usualAck returns the sequence of {"stream":"S","seq":1} without the cost of
// decoding it, and zero for any other form.
func usualAck(data []byte) uint64 {
	colon := bytes.LastIndexByte(data, ':')
	if !bytes.HasPrefix(data, []byte(`{"stream":"`)) || !bytes.HasSuffix(data[:colon], []byte(`"seq"`)) || bytes.Contains(data, []byte(`"error"`)) {
		return 0
	}
	sequence, _ := strconv.ParseUint(string(bytes.TrimSuffix(data[colon+1:], []byte("}"))), 10, 64)
	return sequence
}

func noResponder(reply *nats.Msg) bool {
	return len(reply.Data) == 0 && reply.Header.Get("Status") == "503"
}
