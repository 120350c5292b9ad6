package outbox

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5/pgtype"
)

// BenchmarkEncoding compares this package's encoders with those of the libraries
// that it links. Once a library draws level, the encoder can go.
func BenchmarkEncoding(b *testing.B) {
	headers := map[string]string{
		"traceparent": "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01", "content-type": "application/json", "tenant": "acme",
	}
	ids := slices.Repeat([]string{newIDs(1)}, 1000)
	payloads := slices.Repeat([][]byte{make([]byte, 256)}, 1000)
	types := pgtype.NewMap()
	for _, c := range []struct {
		name   string
		encode func()
	}{
		{"headers/own", func() { headersJSON(headers) }},
		{"headers/json", func() { _, _ = json.Marshal(headers) }},
		{"arrays/own", func() { textLiteral(ids); byteaLiteral(payloads) }},
		{"arrays/pgtype", func() {
			_, _ = types.Encode(pgtype.TextArrayOID, pgtype.TextFormatCode, ids, nil)
			_, _ = types.Encode(pgtype.ByteaArrayOID, pgtype.TextFormatCode, payloads, nil)
		}},
	} {
		b.Run(c.name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				c.encode()
			}
		})
	}
}
