package natsconn

import (
	"encoding/base64"
	"errors"
	"fmt"
	"strings"
	"unicode"
)

// The headers that carry a message's identity across NATS.
const (
	IDHeader  = "Postern-Id"
	KeyHeader = "Postern-Key"
	// StatusHeader stands in for a header named Status on an empty payload,
	// which clients would take for the server's own signal and drop.
	StatusHeader = "Postern-Status"
)

// maxSubject leaves room for the reply subject in the server's 4096-byte
// control line. A longer line would close the connection.
const maxSubject = 3072

// CheckSubject says why a message cannot be published to subject, if so.
func CheckSubject(subject string) error {
	if len(subject) > maxSubject {
		return fmt.Errorf("the subject is %d bytes long, and NATS takes %d", len(subject), maxSubject)
	}
	if strings.ContainsFunc(subject, func(r rune) bool { return r <= ' ' || r == 0x7f }) {
		return fmt.Errorf("subject %q holds a space or a control character", subject)
	}
	for token := range strings.SplitSeq(subject, ".") {
		switch token {
		case "":
			return fmt.Errorf("subject %q has an empty part between dots", subject)
		case "*", ">":
			return fmt.Errorf("subject %q holds a wildcard", subject)
		}
	}
	return nil
}

// CheckName says why name cannot name a stream or consumer, if so.
func CheckName(name string) error {
	if len(name) > 200 || strings.ContainsFunc(name, badInName) {
		return errors.New(`must be at most 200 bytes, without spaces or any of . * > / \`)
	}
	return nil
}

// NameFor turns text into a name for a stream or consumer.
func NameFor(text string) string {
	return strings.Map(func(r rune) rune {
		if badInName(r) {
			return '_'
		}
		return r
	}, text)
}

func badInName(r rune) bool {
	return strings.ContainsRune(`.*>/\`, r) || unicode.IsSpace(r) || !unicode.IsPrint(r)
}

// Reserved reports whether a producer may not set the header: the server obeys
// Nats-* headers as commands, and the id and key are the relay's to state.
func Reserved(name string) bool {
	return len(name) >= 5 && strings.EqualFold(name[:5], "Nats-") ||
		strings.EqualFold(name, IDHeader) || strings.EqualFold(name, KeyHeader)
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
