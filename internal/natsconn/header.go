package natsconn

import (
	"cmp"
	"encoding/base64"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// The headers that carry a message's identity, across NATS and to every other
// destination that has headers.
const (
	IDHeader  = "Postern-Id"
	KeyHeader = "Postern-Key"
	// PositionHeader is set on a message that was read from a stream, whose id
	// may be another's too.
	PositionHeader = "Postern-Position"
)

// statusHeader stands in for a header named Status on an empty payload, which
// clients would take for the server's own signal and drop.
const statusHeader = "Postern-Status"

// SetProducerHeaders adds a producer's headers to header, less the reserved ones.
func SetProducerHeaders(header nats.Header, producer map[string]string, payload []byte) {
	for name, value := range producer {
		if name == "Status" && len(payload) == 0 {
			name = statusHeader
		}
		if !reserved(name) {
			header[name] = []string{EncodeValue(value)}
		}
	}
}

// ReadHeader returns what a stored message's header says. The id is empty if
// the publisher gave none.
func ReadHeader(header nats.Header, payload []byte) (id, key string, producer map[string]string) {
	for name, values := range header {
		if reserved(name) {
			continue
		}
		if name == statusHeader && len(payload) == 0 {
			name = "Status"
		}
		if producer == nil {
			producer = map[string]string{}
		}
		producer[name] = DecodeValue(strings.Join(values, ", "))
	}
	id = cmp.Or(DecodeValue(header.Get(IDHeader)), header.Get(jetstream.MsgIDHeader))
	return id, DecodeValue(header.Get(KeyHeader)), producer
}

// ValidHeaderName reports whether the client can send a header of that name.
func ValidHeaderName(name string) bool {
	return !strings.ContainsFunc(name, func(r rune) bool {
		return r <= ' ' || r > '~' || strings.ContainsRune(`"()/,:;<=>?@[\]{}`, r)
	})
}

// reserved reports whether a producer may not set the header: the server obeys
// Nats-* headers as commands, and the id, key and position are the relay's to state.
func reserved(name string) bool {
	return len(name) >= 5 && strings.EqualFold(name[:5], "Nats-") ||
		strings.EqualFold(name, IDHeader) || strings.EqualFold(name, KeyHeader) || strings.EqualFold(name, PositionHeader)
}

const (
	wordStart = "=?utf-8?b?"
	wordEnd   = "?="
)

// EncodeValue returns a header value that NATS carries unchanged. The client
// trims values and blanks line breaks, which would make different ids equal, so
// such a value travels as an RFC 2047 encoded word. So does a value that looks
// like one, which keeps the encoding reversible.
func EncodeValue(value string) string {
	if value == "" || value[0] > ' ' && value[len(value)-1] > ' ' &&
		strings.IndexByte(value, '\r') < 0 && strings.IndexByte(value, '\n') < 0 && !strings.HasPrefix(value, wordStart) {
		return value
	}
	return wordStart + base64.StdEncoding.EncodeToString([]byte(value)) + wordEnd
}

// DecodeValue undoes [EncodeValue], and leaves alone what that cannot have made.
func DecodeValue(value string) string {
	word, ok := strings.CutPrefix(value, wordStart)
	if !ok {
		return value
	}
	plain, err := base64.StdEncoding.DecodeString(strings.TrimSuffix(word, wordEnd))
	if err != nil || EncodeValue(string(plain)) != value {
		return value
	}
	return string(plain)
}
