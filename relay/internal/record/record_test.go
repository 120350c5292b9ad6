package record_test

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/record"
)

func TestLine(t *testing.T) {
	m := relay.Message{ID: "1", Origin: "q", Subject: "s", Key: "k", Headers: map[string]string{"b": "2", "a": "\"\t"}, Time: time.Unix(1, 5e8)}
	const head = `{"id":"1","origin":"q","position":null,"subject":"s","key":"k","headers":{"a":"\"\u0009","b":"2"},"time":"1970-01-01T00:00:01.5Z",`
	for payload, want := range map[string]string{
		`{"a": 1.0,"a":"<\u0000>"}`: `"encoding":"json","payload":{"a": 1.0,"a":"<\u0000>"}}`,
		"{\n}":                      `"encoding":"text","payload":"{\n}"}`,
		"<\t\r\b\f\u2028\x7f":       `"encoding":"text","payload":"<\u0009\u000d\u0008\u000c` + "\u2028\x7f" + `"}`,
		"":                          `"encoding":"text","payload":""}`,
		"\xff":                      `"encoding":"base64","payload":"/w=="}`,
	} {
		m.Payload = []byte(payload)
		assert.Equal(t, head+want+"\n", string(record.AppendLine(nil, &m)))
	}
}

func FuzzOriginalBytesComeBack(f *testing.F) {
	deepest := strings.Repeat("[", 10000) + strings.Repeat("]", 10000)
	for _, seed := range []string{"", "null", " 1", "{\r}", `"\ud800"`, "a\\\"\x00", "\xff", "\u2028", deepest} {
		f.Add([]byte(seed), seed[:min(len(seed), 10)])
	}
	f.Fuzz(func(t *testing.T, payload []byte, text string) {
		original, err := record.Original(record.Payload(payload))
		require.NoError(t, err)
		require.Equal(t, string(payload), string(original))

		m := relay.Message{ID: text, Origin: text, Subject: text, Key: text, Headers: map[string]string{text: text}, Payload: payload}
		if record.Validate(&m) != nil {
			return
		}
		var lines bytes.Buffer
		require.NoError(t, record.WriteLines(&lines, nil, []*relay.Message{&m, &m}, false))
		got, err := record.ParseLines(lines.Bytes())
		require.NoError(t, err)
		require.Len(t, got, 2)
		require.Equal(t, string(payload), string(got[1].Payload))
		got[1].Payload = payload
		require.Equal(t, m, got[1])
	})
}
