package rig

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPayloadIsJSONOfTheStatedSize(t *testing.T) {
	for _, n := range []int{0, 123_456_789} {
		m := Load{}.Message(n)
		require.Len(t, m.Payload, PayloadBytes)
		require.True(t, json.Valid(m.Payload))
	}
}

func TestTallyCatchesWrongDeliveries(t *testing.T) {
	load := Load{Messages: 4, Keys: 2}
	check := func(published int, delivered ...int) error {
		tally := NewTally(load)
		for _, n := range delivered {
			tally.Add(load.Message(n).ID)
		}
		return tally.Check(published)
	}
	require.NoError(t, check(4, 1, 3, 0, 2))
	require.ErrorContains(t, check(4, 0, 1, 3), "message 2 was not delivered")
	require.ErrorContains(t, check(4, 0, 1, 1, 2, 3), "message 1 was delivered twice")
	require.ErrorContains(t, check(4, 2, 0, 1, 3), "message 0 was delivered after a later one")
	require.ErrorContains(t, check(4, 0, 1, 2, 3, 4), "never published")
	require.ErrorContains(t, check(2, 0, 1, 2), "only 2 published")
}

func TestSamples(t *testing.T) {
	require.Equal(t, "123,000 (0.0500–1,000,000)", Samples{999_900, 0.05, 123_456}.String())
	require.Equal(t, 2.5, Samples{4, 1, 3, 2}.Median())
	require.Equal(t, "not measured", Samples{}.String())
}

func TestSectionKeepsTheRestOfItsPage(t *testing.T) {
	page := filepath.Join(t.TempDir(), "page.md")
	require.NoError(t, os.WriteFile(page, []byte("top\n<!-- a:begin -->\nold\n<!-- a:end -->\nbottom\n"), 0o600))
	require.NoError(t, Section{page, "a"}.Rewrite("new\n"))
	require.ErrorContains(t, Section{page, "b"}.Rewrite("lost"), "add <!-- b:begin -->")
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	require.Equal(t, "top\n<!-- a:begin -->\n\nnew\n\n<!-- a:end -->\nbottom\n", string(text))
}
