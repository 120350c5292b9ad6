//go:build linux

package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"time"
)

// patience bounds every wait for something that should take a moment.
const patience = 90 * time.Second

// process is a child that can be ended and started again, by one fault at a time.
type process struct {
	name string
	dir  string
	argv []string
	env  []string
	// output makes the standard output of each start. It may be nil.
	output func() io.Writer
	// died is told of an exit that nobody asked for.
	died func(error)

	cmd      *exec.Cmd
	exited   chan struct{}
	expected atomic.Bool
}

func (p *process) start() error {
	logFile, err := os.OpenFile(filepath.Join(p.dir, p.name+".log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer logFile.Close()
	cmd := exec.Command(p.argv[0], p.argv[1:]...)
	// Nothing is inherited, so that no variable can point a child at another server.
	cmd.Env, cmd.Stderr = append([]string{"TZ=" + os.Getenv("TZ")}, p.env...), logFile
	if p.output != nil {
		cmd.Stdout = p.output()
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start %s: %w", p.name, err)
	}
	exited := make(chan struct{})
	p.cmd, p.exited = cmd, exited
	p.expected.Store(false)
	go func() {
		defer close(exited)
		_ = cmd.Wait()
		if !p.expected.Load() {
			p.died(fmt.Errorf("%s ended by itself with %s", p.name, cmd.ProcessState))
		}
	}()
	return nil
}

// end signals the process and waits for it, and for the last of its output.
func (p *process) end(signal syscall.Signal) error {
	if p.cmd == nil {
		return nil
	}
	p.expected.Store(true)
	p.signal(signal)
	select {
	case <-p.exited:
		return nil
	case <-time.After(patience):
		return fmt.Errorf("%s still runs %s after the signal %q", p.name, patience, signal)
	}
}

func (p *process) signal(signal syscall.Signal) {
	_ = p.cmd.Process.Signal(signal) // died reports a process that is gone
}

// pause returns early if ctx ends.
func pause(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}

// eventually calls try until it succeeds.
func eventually(ctx context.Context, what string, try func(context.Context) error) error {
	for deadline := time.Now().Add(patience); ; {
		err := try(ctx)
		if err == nil {
			return nil
		}
		if pause(ctx, 50*time.Millisecond); ctx.Err() != nil || time.Now().After(deadline) {
			return fmt.Errorf("gave up waiting for %s: %w", what, err)
		}
	}
}
