//go:build linux

package main

import (
	"errors"
	"flag"
	"fmt"
	"strings"
	"time"
)

type options struct {
	seed                uint64
	duration            time.Duration
	messages, faults    int
	rate                int
	only, plant         string
	lease, grace, limit time.Duration
	postern, natsServer string
	page                string
	keep                bool
	// command starts the same run again.
	command string
	// dir holds the binary, the logs, the verdict and JetStream's files.
	dir string
}

func parseOptions(args []string) (o options, err error) {
	flags := flag.NewFlagSet("chaos", flag.ExitOnError)
	flags.Uint64Var(&o.seed, "seed", 1, "seed of the fault schedule and the workload")
	flags.DurationVar(&o.duration, "duration", 0, "go on for at least this long (default: every kind of fault once)")
	flags.IntVar(&o.messages, "messages", 0, "go on until this many messages are committed")
	flags.IntVar(&o.faults, "faults", 0, "go on until this many faults have struck")
	flags.IntVar(&o.rate, "rate", 1500, "commit at least this many messages per second, averaged over the run")
	flags.StringVar(&o.only, "only", "", "use only these faults, separated by commas")
	flags.StringVar(&o.plant, "plant", "", "plant this bug, or all of them in turn, and fail unless it is caught")
	flags.DurationVar(&o.lease, "lease", 2*time.Second, "the lease of relays and subscribers; the faults' lengths and the limits follow it")
	flags.DurationVar(&o.grace, "grace", 5*time.Second, "delivery must resume within one lease and this long")
	flags.DurationVar(&o.limit, "limit", time.Hour, "give up this long after -duration")
	flags.StringVar(&o.postern, "postern", "", "the binary to test (default: build it)")
	flags.StringVar(&o.natsServer, "nats-server", "", "the binary of the JetStream nodes (default: the version that is linked in)")
	flags.StringVar(&o.page, "write", "", "if the run passes, put its command and table between this page's markers for the -lease")
	flags.BoolVar(&o.keep, "keep", false, "keep the logs and the verdict of a run that passes too")
	_ = flags.Parse(args) // exits on an error

	o.command = fmt.Sprint("just chaos ", o.duration)
	flags.Visit(func(f *flag.Flag) {
		if f.Name != "duration" && f.Name != "keep" {
			o.command += fmt.Sprintf(" -%s %s", f.Name, shellWord(f.Value.String()))
		}
	})
	switch {
	case flags.NArg() > 0 || o.rate < 1 || o.duration < 0 || o.grace < 0:
		return o, errors.New("give flags only, a -rate above 0, and no negative -duration or -grace: see -help")
	case o.lease < shortestLease || o.lease > longestLease:
		return o, fmt.Errorf("-lease must be from %s to %s", shortestLease, longestLease)
	}
	if o.page != "" {
		// A long run should not end by finding that its table has nowhere to go.
		if _, _, err := aroundSection(o.page, o.section()); err != nil {
			return o, err
		}
	}
	_, err = chooseFaults(o.only)
	return o, err
}

// A lingering call must fit into a lease, and the longest fault into the harness's patience.
const shortestLease, longestLease = 2 * time.Second, 20 * time.Second

// resumeLimit is the longest that a message may wait once the faults have ended.
func (o options) resumeLimit() time.Duration { return o.lease + o.grace }

// stuckAfter is how long messages may stand still, with no fault at work, before the run gives up on them.
func (o options) stuckAfter() time.Duration { return 3 * o.resumeLimit() }

// section names the part of the page that this run's table replaces.
func (o options) section() string { return fmt.Sprint("chaos-lease-", o.lease) }

func shellWord(text string) string {
	if text != "" && !strings.ContainsAny(text, " \t\n'\"\\$`&|;<>()*?[]#~!{}") {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
