package main

import (
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func measured(changes counts) []result {
	c := counts{roundTrips: 104, nested + "DELETE": 50, walBytes: 1000, claimPages: 20}
	maps.Copy(c, changes)
	return []result{{workload{name: "drain", limits: []limit{exactly(nested+"DELETE", 50), atMost(roundTrips, 110)}}, cost{counts: c}}}
}

func TestDepartures(t *testing.T) {
	path := filepath.Join(t.TempDir(), "baseline.json")
	written := baseline(nil).updated(measured(nil), 15).updated(measured(counts{walBytes: 2000}), 18)
	require.NoError(t, written.write(path))
	b, err := readBaseline(path)
	require.NoError(t, err)

	for name, c := range map[string]struct {
		version int
		changes counts
		want    []string
	}{
		"unchanged":        {15, nil, nil},
		"within tolerance": {15, counts{walBytes: 1050, claimPages: 30}, nil},
		"past tolerance":   {15, counts{walBytes: 1051}, []string{"drain: WAL bytes: 1051, but the baseline has 1000 ± 50"}},
		"one more":         {15, counts{roundTrips: 105}, []string{"drain: round trips: 105, but the baseline has 104"}},
		"one less":         {15, counts{roundTrips: 103}, []string{"drain: round trips: 103, but the baseline has 104"}},
		"a new statement":  {15, counts{nested + "UPDATE": 1}, []string{"drain: nested UPDATE: 1, but the baseline has 0"}},
		"its own version":  {18, nil, []string{"drain: WAL bytes: 1000, but the baseline has 2000 ± 100"}},
		"unlisted version": {16, counts{walBytes: 9000, roundTrips: 1}, []string{"drain: round trips: 1, but the baseline has 104"}},
	} {
		t.Run(name, func(t *testing.T) { require.Equal(t, c.want, b.departures(measured(c.changes), c.version)) })
	}
	require.Equal(t, []string{"drain: in the baseline, but no such workload"}, b.departures(nil, 15))
	require.Equal(t, []string{"drain: not in the baseline"}, baseline{}.departures(measured(nil), 15))
}

func TestLimitsIgnoreTheBaseline(t *testing.T) {
	require.Empty(t, brokenLimits(measured(counts{roundTrips: 110})))
	require.Equal(t, []string{
		"drain: nested DELETE: 5000, but it must be 50",
		"drain: round trips: 111, but it must be from 1 to 110",
	}, brokenLimits(measured(counts{nested + "DELETE": 5000, roundTrips: 111})))
	require.Len(t, brokenLimits(measured(counts{roundTrips: 0})), 1)
}

func TestDamagedBaselineIsNamed(t *testing.T) {
	path := filepath.Join(t.TempDir(), "baseline.json")
	require.NoError(t, os.WriteFile(path, []byte(`{"drain": {"exakt": {}}}`), 0o600))
	_, err := readBaseline(path)
	require.ErrorContains(t, err, "restore it from git")
}

func TestKeyword(t *testing.T) {
	for statement, want := range map[string]string{
		"COMMIT":                              "COMMIT",
		"-- SELECT nothing\n  delete FROM t":  "DELETE",
		"WITH gone AS (DELETE FROM t) SELECT": "WITH",
		"deleted := ARRAY(SELECT 1)":          "SELECT",
	} {
		require.Equal(t, want, keyword(statement), statement)
	}
}
