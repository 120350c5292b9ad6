package schema_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/schema"
)

func TestParseRefusesWhatPostgreSQLWouldMangle(t *testing.T) {
	for name, want := range map[string]string{
		strings.Repeat("é", 32): "64 bytes", "a\x00": "control character", "a\xff": "invalid UTF-8", "pg_mine": "reserves",
	} {
		_, err := schema.Parse(name)
		require.ErrorContains(t, err, want)
	}
}

// Installed functions hold the hash, so a change would part publishers from subscribers.
func TestChannelIsStable(t *testing.T) {
	name, err := schema.Parse("")
	require.NoError(t, err)
	require.Equal(t, "postern_507287355", name.Channel())
}

func FuzzNameStaysText(f *testing.F) {
	for _, seed := range []string{"Plain_1", `a"b`, "$$", `'; --`, `\`, "@schema@", "${x}", "ü😀"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		name, err := schema.Parse(text)
		if err != nil {
			return
		}
		require.Regexp(t, `^(U&)?"(\w|\\\+[0-9A-F]{6})+" E'(\w|\\U[0-9A-F]{8})+'$`, name.Render("@schema@ @name@"))
	})
}
