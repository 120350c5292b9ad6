package streamsource

import (
	"cmp"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/postern-outbox/postern/internal/natsconn"
)

// parseAckSubject reads a delivery's place and time from its reply subject:
//
//	$JS.ACK.[domain.account.]stream.consumer.deliveries.sequence.consumerSequence.time.pending[.more]
func parseAckSubject(reply string) (sequence uint64, unixNano int64, ok bool) {
	rest, ok := strings.CutPrefix(reply, "$JS.ACK.")
	skip := 3
	switch tokens := strings.Count(rest, ".") + 1; {
	case !ok || tokens < 7 || tokens == 8:
		return 0, 0, false
	case tokens > 7:
		skip = 5
	}
	for range skip {
		_, rest, _ = strings.Cut(rest, ".")
	}
	place, rest, _ := strings.Cut(rest, ".")
	_, rest, _ = strings.Cut(rest, ".")
	stamp, _, _ := strings.Cut(rest, ".")
	sequence, errSequence := strconv.ParseUint(place, 10, 64)
	nanos, errTime := strconv.ParseUint(stamp, 10, 63)
	return sequence, int64(nanos), errSequence == nil && errTime == nil
}

// position names a stream's message. Its time sets it apart from the message
// with the same sequence in an earlier stream of that name.
func position(stream string, sequence uint64, unixNano int64) string {
	var buf [96]byte
	b := append(append(buf[:0], stream...), ':')
	b = append(strconv.AppendUint(b, sequence, 10), ':')
	return string(strconv.AppendInt(b, unixNano, 10))
}

// streamMessage maps what a stream holds to a [Message].
func streamMessage(stream, position, subject string, header nats.Header, payload []byte, at time.Time) Message {
	id, key, headers := natsconn.ReadHeader(header, payload)
	return Message{
		ID:       cmp.Or(id, position),
		Origin:   stream,
		Position: position,
		Subject:  subject,
		Key:      key,
		Headers:  headers,
		Payload:  payload,
		Time:     at,
	}
}
