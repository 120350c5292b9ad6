package pgsink

import (
	"encoding/binary"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/postern-outbox/postern/relay/internal/table"
)

// binaryFormat applies to every parameter.
var binaryFormat = []int16{pgtype.BinaryFormatCode}

// arrays turns rows into the parameters of fromArrays, in PostgreSQL's binary
// format. pgx gives the same bytes, but allocates for each element and takes five
// times the CPU: see BenchmarkArrays.
func arrays(rows []*table.Row) [][]byte {
	text := func(column func(*table.Row) string) []byte {
		size := 0
		for _, r := range rows {
			size += len(column(r))
		}
		array := newArray(pgtype.TextOID, len(rows), size)
		for _, r := range rows {
			value := column(r)
			array = append(binary.BigEndian.AppendUint32(array, uint32(len(value))), value...)
		}
		return array
	}
	times := newArray(pgtype.TimestamptzOID, len(rows), 8*len(rows))
	epoch := time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC).UnixMicro()
	for _, r := range rows {
		times = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(times, 8), uint64(r.Time.UnixMicro()-epoch))
	}
	return [][]byte{
		text(func(r *table.Row) string { return r.RowKey }),
		text(func(r *table.Row) string { return r.ID }),
		text(func(r *table.Row) string { return r.Origin }),
		text(func(r *table.Row) string { return r.Position }),
		text(func(r *table.Row) string { return r.Subject }),
		text(func(r *table.Row) string { return r.Key }),
		text(func(r *table.Row) string { return r.Headers }),
		times,
		text(func(r *table.Row) string { return r.Encoding }),
		text(func(r *table.Row) string { return r.Payload }),
	}
}

// newArray returns an array's header, with room for its elements and their lengths.
func newArray(elementOID uint32, elements, bytes int) []byte {
	const dimensions, hasNulls, lowerBound = 1, 0, 1
	header := [...]uint32{dimensions, hasNulls, elementOID, uint32(elements), lowerBound}
	array := make([]byte, 0, 4*(len(header)+elements)+bytes)
	for _, field := range header {
		array = binary.BigEndian.AppendUint32(array, field)
	}
	return array
}
