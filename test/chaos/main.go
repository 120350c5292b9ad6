//go:build linux

// Command chaos breaks a running Postern on purpose, and counts every message by
// id. docs/faults.md has the method and the results.
//
// It starts all that it touches: PostgreSQL with a synchronous standby, PgBouncer,
// a JetStream cluster, a webhook, relays and subscribers, on loopback. None of them outlives
// it, for which it relies on Linux.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"strings"
	"syscall"
)

func main() {
	log.SetFlags(log.Ltime | log.Lmicroseconds)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal does not wait for the verdict
	err := dispatch(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "chaos:", err)
		os.Exit(1)
	}
}

// dispatch runs the harness, or one of the children that it starts from its own binary.
func dispatch(ctx context.Context, args []string) error {
	switch {
	case len(args) == 2 && args[0] == subscriberRole:
		return runSubscriber(ctx, os.Getenv("POSTERN_DATABASE_URL"), args[1])
	case len(args) == 2 && args[0] == natsRole:
		return runNATS(ctx, args[1])
	}
	o, err := parseOptions(args)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, o.duration+o.limit, errors.New("the run reached its -limit"))
	defer cancel()

	if o.dir, err = os.MkdirTemp("", "postern-chaos-"); err != nil {
		return err
	}
	logFile, err := openLog(o.dir, "harness")
	if err != nil {
		return err
	}
	defer logFile.Close()
	log.SetOutput(io.MultiWriter(logFile, os.Stderr))
	if err := debug.SetCrashOutput(logFile, debug.CrashOptions{}); err != nil {
		return err
	}
	log.Printf("%s, in %s", o.command, o.dir)
	if err := runAndJudge(ctx, o); err != nil {
		fmt.Fprintln(logFile, err)
		return fmt.Errorf("%w\nthe verdict and the logs are in %s", err, o.dir)
	}
	if o.keep {
		return nil
	}
	return os.RemoveAll(o.dir)
}

func runAndJudge(ctx context.Context, o options) error {
	if o.postern == "" {
		o.postern = filepath.Join(o.dir, "postern")
		defer os.Remove(o.postern)
		if err := buildPostern(ctx, o.postern); err != nil {
			return errors.Join(err, (&report{options: o}).saveVerdict(err.Error()))
		}
	}
	if o.plant != "" {
		return catchPlantedBugs(ctx, o)
	}
	r, err := run(ctx, o, nil)
	if r.judged() {
		fmt.Print(r.markdown())
	}
	if err := errors.Join(err, r.failure()); err != nil || o.page == "" {
		return err
	}
	return replaceSection(o.page, o.section(), "    "+o.command+"\n\n"+r.markdown())
}

// buildPostern builds the command in its own module, which has dependencies that this one lacks.
func buildPostern(ctx context.Context, path string) error {
	root, err := exec.CommandContext(ctx, "go", "list", "-m", "-f", "{{.Dir}}", "github.com/postern-outbox/postern").Output()
	if err != nil {
		return fmt.Errorf("find Postern's source: %w; start the harness in the repository, or give it -postern", err)
	}
	build := exec.CommandContext(ctx, "go", "build", "-C", strings.TrimSpace(string(root)), "-o", path, "./cmd/postern")
	if output, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("build postern: %w\n%s", err, output)
	}
	return nil
}
