package natsconn

import (
	"errors"
	"fmt"
	"strings"
	"unicode"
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
