//go:build unix

package main

import (
	"bufio"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/test/testenv"
)

// foreground is the built command, in a process group of its own as under a shell.
type foreground struct {
	cmd     *exec.Cmd
	tempDir string
	// output is what it printed up to the awaited line.
	output string
	rest   io.Reader
}

func startInForeground(t *testing.T, awaited string, args ...string) *foreground {
	// Not t.TempDir: under root, PostgreSQL's user must be able to reach it.
	tempDir, err := os.MkdirTemp("/tmp", "postern-test-")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(tempDir)) })
	require.NoError(t, os.Chmod(tempDir, 0o755))

	f := &foreground{cmd: exec.CommandContext(t.Context(), testenv.Binary(t), args...), tempDir: tempDir}
	f.cmd.Env, f.cmd.SysProcAttr = append(os.Environ(), "TMPDIR="+tempDir), &syscall.SysProcAttr{Setpgid: true}
	f.rest, err = f.cmd.StdoutPipe()
	require.NoError(t, err)
	f.cmd.Stderr = f.cmd.Stdout
	require.NoError(t, f.cmd.Start())
	for lines := bufio.NewScanner(f.rest); !strings.Contains(f.output, awaited); f.output += lines.Text() + "\n" {
		require.True(t, lines.Scan(), f.output)
	}
	return f
}

// pressCtrlC interrupts the command, checks that it leaves nothing, and returns its exit code.
func (f *foreground) pressCtrlC(t *testing.T) int {
	pidFiles, err := filepath.Glob(filepath.Join(f.tempDir, "*", "data", "postmaster.pid"))
	require.NoError(t, err)
	require.Len(t, pidFiles, 1)
	content, err := os.ReadFile(pidFiles[0])
	require.NoError(t, err)
	postmaster, err := strconv.Atoi(strings.Fields(string(content))[0])
	require.NoError(t, err)

	require.NoError(t, syscall.Kill(-f.cmd.Process.Pid, syscall.SIGINT))
	rest, err := io.ReadAll(f.rest)
	require.NoError(t, err)
	if err := f.cmd.Wait(); err != nil {
		_, exited := errors.AsType[*exec.ExitError](err)
		require.True(t, exited, err)
	}
	require.ErrorIs(t, syscall.Kill(postmaster, 0), syscall.ESRCH, "PostgreSQL is still running: %s", rest)
	left, err := os.ReadDir(f.tempDir)
	require.NoError(t, err)
	require.Empty(t, left)
	return f.cmd.ProcessState.ExitCode()
}

func TestDemoLeavesNothingAfterCtrlC(t *testing.T) {
	t.Parallel()
	demo := startInForeground(t, "Started", "demo", "--messages", "1000000")
	require.Equal(t, exitFailure, demo.pressCtrlC(t))
}

func TestWhatDevSuggestsWorks(t *testing.T) {
	t.Parallel()
	testenv.Need(t, "psql")
	dev := startInForeground(t, "Ctrl-C", "dev", "--schema", "it's mine")
	script := "set -e\n"
	for line := range strings.Lines(dev.output) {
		if strings.HasPrefix(line, "  ") {
			script += line
		}
	}
	shell := exec.CommandContext(t.Context(), "/bin/sh", "-c", script)
	shell.Stdin = strings.NewReader(`SELECT 'left: ' || count(*) FROM "it's mine".messages;`)
	out, err := shell.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "Published 1 message")
	require.Contains(t, string(out), "left: 0")
	require.Equal(t, exitOK, dev.pressCtrlC(t))
}
