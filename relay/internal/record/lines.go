package record

import (
	"io"

	"github.com/klauspost/compress/gzip"

	"github.com/postern-outbox/postern/relay"
)

// WriteLines writes the records of valid messages to w, compressed or not. If
// plain is not nil, it also gets them, never compressed.
func WriteLines(w, plain io.Writer, messages []*relay.Message, compress bool) error {
	if compress {
		zipper := gzip.NewWriter(w)
		if err := WriteLines(zipper, plain, messages, false); err != nil {
			return err
		}
		return zipper.Close()
	}
	if plain != nil {
		w = io.MultiWriter(w, plain)
	}
	const chunk = 64 << 10
	var buffer []byte
	for i, m := range messages {
		if buffer = AppendLine(buffer, m); len(buffer) < chunk && i < len(messages)-1 {
			continue
		}
		if _, err := w.Write(buffer); err != nil {
			return err
		}
		buffer = buffer[:0]
	}
	return nil
}

// Extension returns the ending of the name of what [WriteLines] wrote.
func Extension(compress bool) string {
	if compress {
		return ".jsonl.gz"
	}
	return ".jsonl"
}

// Prepare is the ordered.Writer step of a sink that stores lines.
func Prepare(m *relay.Message) (*relay.Message, error) { return m, Validate(m) }
