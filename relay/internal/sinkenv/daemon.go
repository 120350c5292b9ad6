//go:build unix

package sinkenv

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/loopback"
)

// Daemon is a server that a test runs in a temporary directory.
type Daemon struct {
	// Dir is the server's working and home directory.
	Dir string
	// Command is the program and its arguments, and Env what it adds to PATH and HOME.
	Command, Env []string
	// Ready returns nil once the server serves.
	Ready func() error

	lifeline io.Closer
	exited   chan struct{}
	process  *os.Process
}

// NewDaemon returns a daemon, yet to be started, that ends with the test.
func NewDaemon(t *testing.T) *Daemon {
	// t.TempDir can be too long for a socket's name.
	dir, err := os.MkdirTemp("", "postern-")
	require.NoError(t, err)
	d := &Daemon{Dir: dir}
	t.Cleanup(func() {
		d.Kill(t)
		require.NoError(t, os.RemoveAll(dir))
	})
	return d
}

// File writes a file in the daemon's directory, and returns its path.
func (d *Daemon) File(t *testing.T, name, content string) string {
	path := filepath.Join(d.Dir, name)
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// guard kills the server's process group when its input closes, as it does
// however the test process ends.
const guard = `exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-`

// Start starts the server and waits until it is ready.
func (d *Daemon) Start(t *testing.T) {
	t.Helper()
	log, err := os.Create(filepath.Join(d.Dir, "output.log"))
	require.NoError(t, err)
	defer func() { _ = log.Close() }()
	cmd := exec.Command("/bin/sh", append([]string{"-c", guard, "guard"}, d.Command...)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = d.Dir, log, log
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + d.Dir, "TMPDIR=" + d.Dir, "LANG=C.UTF-8"}, d.Env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	lifeline, err := cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	exited := make(chan struct{})
	d.lifeline, d.exited, d.process = lifeline, exited, cmd.Process
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	deadline := time.After(3 * time.Minute)
	for {
		if err = d.Ready(); err == nil {
			return
		}
		select {
		case <-time.After(50 * time.Millisecond):
			continue
		case <-exited:
		case <-deadline:
		}
		output, _ := os.ReadFile(log.Name())
		t.Fatalf("%s did not start: %v\n%s", d.Command[0], err, output[max(0, len(output)-4000):])
	}
}

// Kill ends the server with SIGKILL, so only what it had written survives.
func (d *Daemon) Kill(*testing.T) {
	if d.lifeline != nil {
		_ = d.lifeline.Close()
		<-d.exited
	}
}

// Freeze suspends the server, with its connections open, until thaw is called.
func (d *Daemon) Freeze(t *testing.T) (thaw func()) {
	require.NoError(t, d.process.Signal(syscall.SIGSTOP))
	// Its threads run on until one of them has taken the signal.
	_, err := syscall.Wait4(d.process.Pid, nil, syscall.WUNTRACED, nil)
	require.NoError(t, err)
	return func() { require.NoError(t, d.process.Signal(syscall.SIGCONT)) }
}

var portsGiven sync.Map

// Port returns a free port that no other server of this process was given.
func Port(t *testing.T) int {
	for {
		port, err := loopback.FreePort()
		require.NoError(t, err)
		if _, given := portsGiven.LoadOrStore(port, true); !given {
			return port
		}
	}
}
