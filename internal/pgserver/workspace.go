package pgserver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	// patience bounds each wait for a server to start or stop.
	patience     = 2 * time.Minute
	pollInterval = 20 * time.Millisecond

	workspacePrefix = "postern-pg-"
)

// workspace is a temporary directory in which one program runs at a time. Its
// guard ends that program if this process dies first.
type workspace struct {
	dir   string
	env   []string
	owner account
	guard *guard
}

func newWorkspace() (*workspace, error) {
	owner, err := serverAccount()
	if err != nil {
		return nil, err
	}
	w := &workspace{owner: owner}
	// The caller's PG* variables describe some other server.
	w.env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "PG") })
	// On macOS the postmaster refuses to start without a valid locale.
	w.env = append(w.env, "LC_ALL=C")
	if w.dir, err = os.MkdirTemp(owner.tempDir(), workspacePrefix); err != nil {
		return nil, err
	}
	if err = owner.own(w.dir); err == nil {
		w.guard, err = newGuard(w.dir)
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(w.dir))
	}
	return w, nil
}

func (w *workspace) id() string { return strings.TrimPrefix(filepath.Base(w.dir), workspacePrefix) }

func (w *workspace) path(name string) string { return filepath.Join(w.dir, filepath.FromSlash(name)) }

func (w *workspace) write(name, content string) error {
	if err := os.WriteFile(w.path(name), []byte(content), 0o600); err != nil {
		return err
	}
	return w.owner.own(w.path(name))
}

// log returns the end of what the workspace's programs have printed.
func (w *workspace) log() string {
	const keep = 4000
	text, _ := os.ReadFile(w.path("log"))
	return strings.TrimSpace(string(text[max(0, len(text)-keep):]))
}

func (w *workspace) remove() error {
	err := os.RemoveAll(w.dir)
	w.guard.close()
	return err
}

// run runs a program to its end.
func (w *workspace) run(ctx context.Context, program string, args ...string) error {
	p, err := w.spawn(program, args...)
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		p.kill()
		return ctx.Err()
	case <-p.exited:
	}
	if p.err != nil {
		return fmt.Errorf("%s: %w\n%s", program, p.err, w.log())
	}
	return os.Truncate(w.path("log"), 0)
}

// serve starts a program and waits until databaseURL answers.
func (w *workspace) serve(ctx context.Context, databaseURL, program string, args ...string) (*process, error) {
	p, err := w.spawn(program, args...)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	// Whatever else holds the port may never answer, so an exit ends the attempt.
	go func() {
		select {
		case <-p.exited:
			cancel()
		case <-ctx.Done():
		}
	}()
	for ctx.Err() == nil {
		if _, err = query(ctx, databaseURL, "SELECT 1"); err == nil {
			return p, nil
		}
		time.Sleep(pollInterval)
	}
	if p.hasExited() {
		return nil, fmt.Errorf("%s ended with %s\n%s", program, p.cmd.ProcessState, w.log())
	}
	return nil, errors.Join(fmt.Errorf("wait for %s: %w", program, ctx.Err()), p.stop(context.WithoutCancel(ctx), immediate))
}

func (w *workspace) spawn(program string, args ...string) (*process, error) {
	log, err := os.OpenFile(w.path("log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = w.dir, w.env, log, log, w.owner.procAttr()
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	w.guard.watch(cmd.Process.Pid)
	p := &process{cmd: cmd, exited: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		w.guard.forget()
		close(p.exited)
	}()
	return p, nil
}

// shutdown is one of PostgreSQL's shutdown modes.
type shutdown int

const (
	fast shutdown = iota
	immediate
)

type process struct {
	cmd    *exec.Cmd
	exited chan struct{}
	err    error // set before exited closes
}

func (p *process) hasExited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

func (p *process) stop(ctx context.Context, mode shutdown) error {
	if err := p.signal(mode); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	select {
	case <-p.exited:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
