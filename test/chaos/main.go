//go:build linux

// Command chaos breaks a running Postern on purpose, and counts every message by
// id. docs/guarantees.md has the method and the results.
//
// It starts all that it touches: PostgreSQL with a synchronous standby, PgBouncer,
// a JetStream cluster, relays and subscribers, on loopback. None of them outlives
// it, for which it relies on Linux.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

type options struct {
	seed             uint64
	duration         time.Duration
	messages, faults int
	rate             int
	only, plant      string
	grace, limit     time.Duration
	postern, page    string
	// dir holds the binary, the logs and JetStream's files.
	dir string
}

func main() {
	log.SetFlags(log.Ltime | log.Lmicroseconds)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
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
	case len(args) == 1 && args[0] == subscriberRole:
		return runSubscriber(ctx, os.Getenv("POSTERN_DATABASE_URL"))
	case len(args) == 2 && args[0] == natsRole:
		return runNATS(ctx, args[1])
	}
	var o options
	flags := flag.NewFlagSet("chaos", flag.ExitOnError)
	flags.Uint64Var(&o.seed, "seed", 1, "seed of the fault schedule and the workload")
	flags.DurationVar(&o.duration, "duration", 0, "go on for at least this long (default: every kind of fault once)")
	flags.IntVar(&o.messages, "messages", 0, "go on until this many messages are committed")
	flags.IntVar(&o.faults, "faults", 0, "go on until this many faults have struck")
	flags.IntVar(&o.rate, "rate", 1500, "messages published per second, apart from a burst before each fault")
	flags.StringVar(&o.only, "only", "", "use only these faults, separated by commas")
	flags.StringVar(&o.plant, "plant", "", "plant this bug, or all of them in turn, and fail unless it is caught")
	flags.DurationVar(&o.grace, "grace", 5*time.Second, "delivery must resume within one lease and this long")
	flags.DurationVar(&o.limit, "limit", time.Hour, "give up this long after -duration")
	flags.StringVar(&o.postern, "postern", "", "the binary to test (default: build it)")
	flags.StringVar(&o.page, "write", "", "if the run passes, put its table between the markers in this page")
	_ = flags.Parse(args) // exits on an error
	if flags.NArg() > 0 || o.rate < 1 || o.duration < 0 {
		return errors.New("give flags only, a -rate above 0 and no negative -duration: see -help")
	}
	if _, err := chooseFaults(o.only); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, o.duration+o.limit, errors.New("the run reached its -limit"))
	defer cancel()

	var err error
	if o.dir, err = os.MkdirTemp("", "postern-chaos-"); err != nil {
		return err
	}
	if err := runAndJudge(ctx, o); err != nil {
		return fmt.Errorf("%w\nthe logs are in %s", err, o.dir)
	}
	return os.RemoveAll(o.dir)
}

func runAndJudge(ctx context.Context, o options) error {
	if o.postern == "" {
		o.postern = filepath.Join(o.dir, "postern")
		defer os.Remove(o.postern)
		if err := buildPostern(ctx, o.postern); err != nil {
			return err
		}
	}
	if o.plant != "" {
		return catchPlantedBugs(ctx, o)
	}
	r, err := run(ctx, o, nil)
	if r == nil {
		return err
	}
	table := r.markdown()
	fmt.Print(table)
	if err := errors.Join(err, r.failure()); err != nil || o.page == "" {
		return err
	}
	return replaceSection(o.page, table)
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
