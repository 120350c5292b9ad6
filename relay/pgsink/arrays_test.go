package pgsink

import (
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay/internal/table"
)

func arraysByPgx(types *pgtype.Map, rows []*table.Row) (params [][]byte, err error) {
	var texts [9][]string
	for i := range texts {
		texts[i] = make([]string, len(rows))
	}
	times := make([]time.Time, len(rows))
	for n, r := range rows {
		for i, text := range [...]string{r.RowKey, r.ID, r.Origin, r.Position, r.Subject, r.Key, r.Headers, r.Encoding, r.Payload} {
			texts[i][n] = text
		}
		times[n] = r.Time
	}
	add := func(oid uint32, value any) {
		var param []byte
		if err == nil {
			param, err = types.Encode(oid, pgtype.BinaryFormatCode, value, nil)
		}
		params = append(params, param)
	}
	for i, column := range texts {
		if i == 7 {
			add(pgtype.TimestamptzArrayOID, times)
		}
		add(pgtype.TextArrayOID, column)
	}
	return params, err
}

func sampleRows() (rows []*table.Row) {
	for i := range 500 {
		id := fmt.Sprintf("%036d", i)
		rows = append(rows, &table.Row{
			RowKey: "orders/" + id, ID: id, Origin: "orders", Subject: "orders.paid", Key: "Zoë", Headers: "{}",
			Time: time.UnixMicro(int64(i) * 4e12), Encoding: "json", Payload: fmt.Sprintf(`{"text":"%0245d"}`, i),
		})
	}
	return rows
}

func TestArraysAreWhatPgxWouldSend(t *testing.T) {
	rows := sampleRows()
	want, err := arraysByPgx(pgtype.NewMap(), rows)
	require.NoError(t, err)
	require.Equal(t, want, arrays(rows))
}

func BenchmarkArrays(b *testing.B) {
	rows, types := sampleRows(), pgtype.NewMap()
	b.Run("own", func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			arrays(rows)
		}
	})
	b.Run("pgx", func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			_, _ = arraysByPgx(types, rows)
		}
	})
}
