//go:build compat

package compat

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// patience bounds every wait. It is long because CI machines are busy.
const patience = 2 * time.Minute

// process is a program that ends with its test at the latest.
type process struct {
	cmd            *exec.Cmd
	stdout, stderr transcript
	done           chan struct{}
	err            error // set before done closes
}

// transcript can be read while the program writes.
type transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (s *transcript) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(p)
}

func (s *transcript) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

// start keeps the caller's environment from the program, which thus reaches only the test's servers.
func start(t *testing.T, env []string, program string, args ...string) *process {
	t.Helper()
	ctx, kill := context.WithTimeout(context.Background(), 3*patience)
	p := &process{cmd: exec.CommandContext(ctx, program, args...), done: make(chan struct{})}
	p.cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "TMPDIR=" + os.TempDir()}, env...)
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	t.Cleanup(kill)
	require.NoError(t, p.cmd.Start())
	go func() {
		p.err = p.cmd.Wait()
		close(p.done)
	}()
	t.Cleanup(func() {
		running := !p.ended()
		kill()
		<-p.done
		if running && t.Failed() {
			log := p.stderr.String()
			t.Logf("%s was still running:\n%s", p.cmd, log[max(0, len(log)-2000):])
		}
	})
	return p
}

func (p *process) ended() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// wait returns once the program has ended, however it ended.
func (p *process) wait() *process {
	<-p.done
	return p
}

// succeed returns the program's output, and requires the exit code 0.
func (p *process) succeed(t *testing.T) string {
	t.Helper()
	require.NoError(t, p.wait().err, "%s\n%s%s", p.cmd, &p.stdout, &p.stderr)
	return p.stdout.String()
}

// stop is succeed for a program that runs until it is told to end.
func (p *process) stop(t *testing.T) string {
	t.Helper()
	require.NoError(t, p.cmd.Process.Signal(syscall.SIGTERM), "%s\n%s", p.cmd, &p.stderr)
	return p.succeed(t)
}

// start starts the build's postern command on a database.
func (b *build) start(t *testing.T, databaseURL string, args ...string) *process {
	t.Helper()
	return start(t, []string{"POSTERN_DATABASE_URL=" + databaseURL}, b.postern, args...)
}

// run returns the output of a postern command that has to succeed.
func (b *build) run(t *testing.T, databaseURL string, args ...string) string {
	t.Helper()
	return b.start(t, databaseURL, args...).succeed(t)
}

// await polls, since what it waits for happens in other processes.
func await(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !happened(); time.Sleep(25 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func lines(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == '\n' })
}
