package outbox

import (
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"
)

// Message is what is published. Only Queue is required.
type Message struct {
	Queue string
	// Payload arrives byte for byte. Nil arrives as empty.
	Payload []byte
	// Subject becomes the NATS subject, Kafka topic or routing key, and is what
	// bindings filter on. The default is the queue's name.
	Subject string
	// Key orders the message after the earlier ones with the same queue and key.
	Key     string
	Headers map[string]string
	// ID is the same on every delivery, so that destinations can deduplicate. The
	// default is a new UUID. The outbox does not check that it is unique: see DedupKey.
	ID string

	// Delay holds the message back, counted on the database's clock from the
	// publish, not from the commit. DeliverAt does so until a time. Set one at
	// most, and no Key, whose later messages would have to wait.
	Delay     time.Duration
	DeliverAt time.Time

	// DedupKey makes the publish a no-op while the queue holds a message with the
	// same one. It also names the message for [Publisher.Cancel].
	DedupKey string
}

// Receipt says what became of a published message, provided that its transaction commits.
type Receipt struct {
	// ID is the message's own id, even if it is a duplicate.
	ID string
	// Duplicate means that nothing was stored, because of Message.DedupKey.
	Duplicate bool
}

// The limits on a message. The SQL function publish has the same.
const (
	DefaultMaxPayloadBytes = 16 << 20

	maxNameBytes   = 255  // queue and id
	maxKeyBytes    = 1024 // key, subject and deduplication key
	maxHeaderBytes = 32 << 10
)

// The limits on one call. They keep its statement under PostgreSQL's gigabyte
// even where payloads travel as hexadecimal text.
const (
	// MaxBatchBytes bounds the sum of the messages' payloads, headers and names.
	MaxBatchBytes    = 256 << 20
	MaxBatchMessages = 1_000_000
)

// ErrInvalid is wrapped by every error about input that was refused before any
// SQL was sent. The caller's transaction is still usable.
var ErrInvalid = errors.New("invalid input")

// MessageError names the message for which a whole call was refused. It wraps [ErrInvalid].
type MessageError struct {
	// Index is the message's position in the call, from 0.
	Index int
	Err   error
}

func (e *MessageError) Error() string {
	return fmt.Sprintf("outbox: message %d: %v", e.Index, e.Err)
}

// Unwrap returns [ErrInvalid] and the cause.
func (e *MessageError) Unwrap() []error { return []error{ErrInvalid, e.Err} }

// check never quotes a value, which may be a secret.
func (m *Message) check(maxPayload int) error {
	if err := checkQueue(m.Queue); err != nil {
		return err
	}
	for _, f := range [...]struct {
		name, value string
		limit       int
	}{
		{"ID", m.ID, maxNameBytes}, {"Key", m.Key, maxKeyBytes},
		{"Subject", m.Subject, maxKeyBytes}, {"DedupKey", m.DedupKey, maxKeyBytes},
	} {
		if err := checkText(f.name, f.value, f.limit); err != nil {
			return err
		}
	}
	switch {
	case len(m.Payload) > maxPayload:
		return fmt.Errorf("Payload has %d bytes and the limit is %d; send a reference, or raise MaxPayloadBytes", len(m.Payload), maxPayload)
	case m.Delay != 0 && !m.DeliverAt.IsZero():
		return errors.New("both Delay and DeliverAt are set; give one")
	case m.DeliverAt.After(lastDue):
		return errors.New("DeliverAt is after the year 9999; give an earlier time")
	case m.Key != "" && (m.Delay > 0 || !m.DeliverAt.IsZero() && m.DeliverAt.After(time.Now())):
		return errors.New("a message with a Key cannot be scheduled, as it would hold up its key; drop the key or the delay")
	}
	return checkHeaders(m.Headers)
}

var lastDue = time.Date(9999, time.December, 31, 23, 59, 59, 0, time.UTC)

func checkQueue(queue string) error {
	if queue == "" {
		return errors.New("Queue is empty; name one")
	}
	if err := checkText("Queue", queue, maxNameBytes); err != nil {
		return err
	}
	if strings.ContainsFunc(queue, func(r rune) bool { return r < ' ' || r == 0x7f }) {
		return errors.New("Queue holds a control character; remove it")
	}
	return nil
}

func checkHeaders(headers map[string]string) error {
	size := 0
	for name, value := range headers {
		if name == "" {
			return errors.New("a header has an empty name; name it")
		}
		if size += jsonLen(name) + len(": ") + jsonLen(value) + len(", "); size > maxHeaderBytes {
			return fmt.Errorf("Headers are over %d bytes as JSON; move data to the payload", maxHeaderBytes)
		}
		if !isText(name) || !isText(value) {
			return fmt.Errorf("header %.64q %s", name, notText)
		}
	}
	return nil
}

const notText = "holds NUL or invalid UTF-8, which PostgreSQL cannot store as text; encode it, as base64 for example"

func checkText(field, value string, limit int) error {
	switch {
	case len(value) > limit:
		return fmt.Errorf("%s has %d bytes and the limit is %d; shorten or hash it", field, len(value), limit)
	case !isText(value):
		return fmt.Errorf("%s %s", field, notText)
	}
	return nil
}

func isText(s string) bool { return s == "" || strings.IndexByte(s, 0) < 0 && utf8.ValidString(s) }

// size is what the message counts toward [MaxBatchBytes].
func (m *Message) size() int {
	size := len(m.Payload) + len(m.Queue) + len(m.ID) + len(m.Key) + len(m.Subject) + len(m.DedupKey)
	for name, value := range m.Headers {
		size += jsonLen(name) + jsonLen(value) + len(":,")
	}
	return size
}
