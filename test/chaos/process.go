//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/postern-outbox/postern/test/chaos/check"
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
	starts   atomic.Int32
}

func (p *process) start() error {
	logFile, err := openLog(p.dir, p.name)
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
	fmt.Fprintln(logFile, "chaos:", check.Now(), "starts", p.name)
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start %s: %w", p.name, err)
	}
	exited := make(chan struct{})
	p.cmd, p.exited = cmd, exited
	p.expected.Store(false)
	p.starts.Add(1)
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

// until waits for something to hold.
func until(ctx context.Context, what string, holds func() bool) error {
	return eventually(ctx, what, func(context.Context) error {
		if !holds() {
			return errNotYet
		}
		return nil
	})
}

var errNotYet = errors.New("it has not happened")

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
