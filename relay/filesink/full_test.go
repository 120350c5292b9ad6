//go:build linux || darwin

package filesink_test

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay/internal/sinkenv"
)

// A limit on file size fails a write midway, as a full disk does. It binds the
// whole process, so the test runs in a child.
func TestDiskFillsMidFile(t *testing.T) {
	const marker = "POSTERN_TEST_FILE_LIMIT"
	if os.Getenv(marker) == "" {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), marker+"=1")
		output, err := child.CombinedOutput()
		require.NoError(t, err, "%s", output)
		require.Contains(t, string(output), "--- PASS")
		return
	}
	dir := t.TempDir()
	sink := open(t, "file://"+dir)
	small, large := sinkenv.Message("a", "", "1"), sinkenv.Message("b", "", strings.Repeat("x", 10_000))

	var usual syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &usual))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 4096, Max: usual.Max}))
	assert.Contains(t, sinkenv.Write(t, sink, "unavailable unavailable", small, large), "file too large")
	assert.Empty(t, files(t, dir))

	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &usual))
	sinkenv.Write(t, sink, "stored stored", small, large)
	assert.Len(t, read(t, dir), 2)
}
