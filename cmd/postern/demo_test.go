package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDemoVerifiesOrders(t *testing.T) {
	t.Parallel()
	got := postern(t, "", "demo", "--messages", "1100")
	require.Equal(t, exitOK, got.code, got)
	for _, want := range []string{"1,100 orders", "100 transactions", "1,100 committed messages", "1,000 keys in order"} {
		require.Contains(t, got.stdout, want)
	}
	require.Empty(t, got.stderr)
}

func TestDemoCarriesAFile(t *testing.T) {
	t.Parallel()
	lines := `{"k":" é\n"}` + "\n" + `{"k":2,"big":"` + strings.Repeat("x", 2<<20) + `"}` + "\n" + `{"k":2}`
	got := postern(t, lines, "demo", "-", "--key-field", "k", "--schema", "Out Box")
	require.Equal(t, exitOK, got.code, got)
	require.Contains(t, got.stdout, "3 committed messages")
	require.Contains(t, got.stdout, "2 keys in order")
}

func TestDemoRefusesWhatItWouldIgnore(t *testing.T) {
	t.Parallel()
	for _, line := range []string{"demo --messages 0", "demo --key-field k", "demo file --messages 5", "demo --database-url x", "dev --database-url x"} {
		require.Equal(t, exitUsage, postern(t, "", strings.Fields(line)...).code, line)
	}
}
