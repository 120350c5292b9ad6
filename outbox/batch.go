package outbox

import (
	"encoding/hex"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
)

// batch holds checked messages as the parallel arrays that the function _publish
// takes. An array that no message uses stays nil, and is sent as NULL.
type batch struct {
	queues, ids []string
	payloads    [][]byte
	// An empty element is unset.
	keys, subjects, headers, delays, deliverAts, dedupKeys []string
}

func newBatch(n int) *batch {
	names := make([]string, 2*n)
	return &batch{queues: names[:n], ids: names[n:], payloads: make([][]byte, n)}
}

func (b *batch) set(i int, m *Message) {
	optional := func(column *[]string, value string) {
		if value == "" {
			return
		}
		if *column == nil {
			*column = make([]string, len(b.ids))
		}
		(*column)[i] = value
	}
	b.queues[i], b.ids[i], b.payloads[i] = m.Queue, m.ID, m.Payload
	if m.Payload == nil {
		b.payloads[i] = []byte{}
	}
	optional(&b.keys, m.Key)
	optional(&b.subjects, m.Subject)
	optional(&b.headers, headersJSON(m.Headers))
	optional(&b.dedupKeys, m.DedupKey)
	// Both round up to PostgreSQL's microsecond, so that a timer is never early.
	if m.Delay > 0 {
		optional(&b.delays, strconv.FormatInt((m.Delay-1).Microseconds()+1, 10))
	}
	if m.DeliverAt.After(time.Unix(0, 0)) {
		optional(&b.deliverAts, m.DeliverAt.Add(time.Microsecond-1).UTC().Format("2006-01-02 15:04:05.000000Z"))
	}
}

// arguments is for pgx, and uses only types that it can encode in every query mode.
func (b *batch) arguments() []any {
	return []any{
		b.queues, b.ids, b.payloads, nullable(b.keys), nullable(b.subjects), nullable(b.headers),
		textLiteral(b.delays), textLiteral(b.deliverAts), nullable(b.dedupKeys),
	}
}

func nullable(column []string) []pgtype.Text {
	if column == nil {
		return nil
	}
	texts := make([]pgtype.Text, len(column))
	for i, s := range column {
		texts[i] = pgtype.Text{String: s, Valid: s != ""}
	}
	return texts
}

// literals is for database/sql, where only a string carries an array through every
// driver, lib/pq included. pgtype could write these literals, but takes several
// times the CPU and memory: see BenchmarkEncoding.
func (b *batch) literals() []any {
	return []any{
		textLiteral(b.queues), textLiteral(b.ids), byteaLiteral(b.payloads),
		textLiteral(b.keys), textLiteral(b.subjects), textLiteral(b.headers),
		textLiteral(b.delays), textLiteral(b.deliverAts), textLiteral(b.dedupKeys),
	}
}

var escapeElement = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// textLiteral returns an array literal, or nil for a nil column.
func textLiteral(column []string) any {
	if column == nil {
		return nil
	}
	var b strings.Builder
	separator := byte('{')
	for _, s := range column {
		b.WriteByte(separator)
		separator = ','
		if s == "" {
			b.WriteString("NULL")
			continue
		}
		b.WriteByte('"')
		b.WriteString(escapeElement.Replace(s))
		b.WriteByte('"')
	}
	b.WriteByte('}')
	return b.String()
}

func byteaLiteral(payloads [][]byte) string {
	const prefix = `\\x`
	size := 1
	for _, payload := range payloads {
		size += 1 + len(prefix) + hex.EncodedLen(len(payload))
	}
	var b strings.Builder
	b.Grow(size)
	encoder := hex.NewEncoder(&b)
	separator := byte('{')
	for _, payload := range payloads {
		b.WriteByte(separator)
		separator = ','
		b.WriteString(prefix)
		_, _ = encoder.Write(payload) // a Builder takes every write
	}
	b.WriteByte('}')
	return b.String()
}
