package outbox_test

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/test/testenv"
)

// BenchmarkPublish is for profiling the client. The rates in the docs come from the benchmarks folder.
func BenchmarkPublish(b *testing.B) {
	for _, size := range []int{1, 1000} {
		b.Run(fmt.Sprint("batch of ", size), func(b *testing.B) {
			pool := testenv.Pool(b)
			publisher, err := outbox.New(outbox.Config{Schema: testenv.Schema(b, pool)})
			require.NoError(b, err)
			msgs := slices.Repeat([]outbox.Message{{Queue: "q", Key: "k", Payload: make([]byte, 256)}}, size)
			b.ReportAllocs()
			require.NoError(b, pgx.BeginFunc(context.Background(), pool, func(tx pgx.Tx) (err error) {
				for err == nil && b.Loop() {
					_, err = publisher.Publish(b.Context(), tx, msgs...)
				}
				return err
			}))
			b.ReportMetric(float64(b.N*size)/b.Elapsed().Seconds(), "msgs/s")
		})
	}
}
