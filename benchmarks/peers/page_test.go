package main

import (
	"encoding/xml"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/benchmarks/internal/rig"
)

func TestPageGivesRatiosAndNamesPeersWins(t *testing.T) {
	text := page(workloads(), results{
		"drain": {Series: map[string]figures{
			"drain":                  {rate: {90, 100, 300}},
			"drain, River":           {rate: {20}},
			"drain, Watermill queue": {rate: {125}},
			"drain, bare SQL":        {rate: {400}},
		}},
		"latency": {Series: map[string]figures{
			"latency":        {medianLatency: {1}, p99Latency: {8}},
			"latency, River": {medianLatency: {2}, p99Latency: {4}},
		}},
	})
	require.Contains(t, text, "| 100 (90.0–300) | River | 20.0 | 5.00 × |\n")
	require.Contains(t, text, "| 0.80 × |\n")
	require.Contains(t, text, "| 0.50 × |\n")
	require.Contains(t, text, "| 2.00 × |\n")
	require.Contains(t, text, `Where a peer wins:

- Drain 200,000 messages, messages/s: Watermill, queue schema is 1.25 times as fast.
- Publish to handler, idle queue, ms p99: River is 2.00 times as fast.

Not measured: `+"`keys`")
}

func TestSoakReportHasAColumnPerMinute(t *testing.T) {
	var rising rig.Samples
	for i := range soakStretches {
		rising = append(rising, float64(5*(i+1)))
	}
	level := slices.Repeat(rig.Samples{7}, soakStretches)
	text := soakReport("Soak", figures{elapsed: rising, tableSize: level, indexSize: rising, p99Latency: rising})
	require.Contains(t, text, "| Up to | 60 s | 120 s | 180 s | 240 s | 300 s |\n")
	require.Contains(t, text, "| MiB of indexes | 60.0 | 120 | 180 | 240 | 300 |\n")
	require.Contains(t, text, "| ms p99, median stretch | 32.5 | 92.5 |")
}

func TestKeptResultsDraw(t *testing.T) {
	kept, err := readResults(resultsFile)
	require.NoError(t, err)
	require.NoError(t, resultsSection.Check())
	require.NoError(t, xml.Unmarshal([]byte(chart(kept)), new(struct{})))
	require.NotContains(t, chart(kept), "NaN")
}

func TestWorkloadsThatShareASeriesAreInterleaved(t *testing.T) {
	chosen, err := choose([]string{"backlog", "neighbours", "relay", "keys"})
	require.NoError(t, err)
	var names [][]string
	for _, group := range groups(chosen) {
		names = append(names, []string{group[0].name, group[1].name})
	}
	require.Equal(t, [][]string{{"keys", "neighbours"}, {"relay", "backlog"}}, names)

	_, err = choose([]string{"dran"})
	require.ErrorContains(t, err, `no workload is named "dran"`)
}
