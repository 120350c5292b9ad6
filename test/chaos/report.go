//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/nats-io/nats-server/v2/server"

	"github.com/postern-outbox/postern/test/chaos/check"
)

// repeatLimit is what can be in flight in all subscribers when one fault strikes.
const repeatLimit = replicas * inFlight

// report is a finished run.
type report struct {
	check.Result
	options  options
	took     time.Duration
	postgres int
	// pooled counts the faults that struck with PgBouncer in place.
	pooled int
}

// failure returns nil if every promise was kept.
func (r *report) failure() error {
	var problems []error
	for v := range check.Violations {
		if n := r.Total(v); n > 0 {
			problems = append(problems, fmt.Errorf("%d messages: %s", n, v))
		}
	}
	for _, example := range r.Examples {
		problems = append(problems, errors.New(example))
	}
	for _, v := range r.Verdicts {
		name := fmt.Sprint(v.Faults, ", ended at ", time.Unix(0, int64(v.End)).Format(time.TimeOnly))
		if limit := repeatLimit * len(v.Faults); v.Repeated > limit {
			problems = append(problems, fmt.Errorf("%s: %d repeats, but at most %d can be in flight", name, v.Repeated, limit))
		}
		if limit := lease + r.options.grace; v.Resumed > limit {
			problems = append(problems, fmt.Errorf("%s: delivery resumed after %.1f s; the limit is %s", name, v.Resumed.Seconds(), limit))
		}
	}
	return errors.Join(problems...)
}

func (r *report) markdown() string {
	var b strings.Builder
	b.WriteString("| Fault | Times |")
	for v := range check.Violations {
		fmt.Fprintf(&b, " %s |", strings.ToUpper(v.String()[:1])+v.String()[1:])
	}
	b.WriteString(" Repeated (most at once) | Resumed in s, median / worst | Caught up in s, median / worst |\n|---|" + strings.Repeat("--:|", int(check.Violations)+4) + "\n")
	for _, f := range allFaults {
		r.row(&b, "`"+f.name+"`", func(faults []string) bool { return slices.Equal(faults, []string{f.name}) })
	}
	r.row(&b, "Two at once", func(faults []string) bool { return len(faults) == 2 })
	r.row(&b, "Three at once", func(faults []string) bool { return len(faults) == 3 })
	r.row(&b, "**All**", func([]string) bool { return true })

	struck := 0
	for _, v := range r.Verdicts {
		struck += len(v.Faults)
	}
	n := func(count int) string { return humanize.Comma(int64(count)) }
	fmt.Fprintf(&b, "\n- %s faults in %s, %s of them behind PgBouncer. The limits are %s repeats per fault and %s to resume.\n",
		n(struck), r.took.Round(time.Second), n(r.pooled), n(repeatLimit), lease+r.options.grace)
	fmt.Fprintf(&b, "- %s messages committed, %s of them without the publisher being told. %s rolled back, and %s were dead-lettered.\n",
		n(r.Committed), n(r.InDoubt), n(r.RolledBack), n(r.DeadLetters))
	fmt.Fprintf(&b, "- Handlers ran on %s messages and failed on %s. For %s, no stored outcome was confirmed.\n",
		n(r.Handlings), n(r.Failures), n(r.Unaccepted))
	fmt.Fprintf(&b, "- Seed %d, PostgreSQL %d, nats-server %s, all on one %s/%s machine with %d cores.\n",
		r.options.seed, r.postgres, server.VERSION, runtime.GOOS, runtime.GOARCH, runtime.NumCPU())
	return b.String()
}

// row sums up the episodes that match, if there are any.
func (r *report) row(b *strings.Builder, title string, match func(faults []string) bool) {
	var broken [check.Violations]int
	var repeated, mostRepeated int
	var resumed, caughtUp []time.Duration
	for _, v := range r.Verdicts {
		if !match(v.Faults) {
			continue
		}
		for kind, n := range v.Broken {
			broken[kind] += n
		}
		repeated, mostRepeated = repeated+v.Repeated, max(mostRepeated, v.Repeated)
		resumed, caughtUp = append(resumed, v.Resumed), append(caughtUp, v.CaughtUp)
	}
	if len(resumed) == 0 {
		return
	}
	fmt.Fprintf(b, "| %s | %d |", title, len(resumed))
	for _, n := range broken {
		fmt.Fprintf(b, " %d |", n)
	}
	fmt.Fprintf(b, " %d (%d) | %s | %s |\n", repeated, mostRepeated, medianAndWorst(resumed), medianAndWorst(caughtUp))
}

func medianAndWorst(times []time.Duration) string {
	slices.Sort(times)
	return fmt.Sprintf("%.1f / %.1f", times[len(times)/2].Seconds(), slices.Max(times).Seconds())
}

const beginMarker, endMarker = "<!-- chaos:begin -->", "<!-- chaos:end -->"

// replaceSection puts text between the markers in a page, and leaves the rest as it is.
func replaceSection(path, text string) error {
	page, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	before, rest, _ := strings.Cut(string(page), beginMarker)
	_, after, found := strings.Cut(rest, endMarker)
	if !found {
		return fmt.Errorf("%s needs %s and then %s, to say where the table goes", path, beginMarker, endMarker)
	}
	return os.WriteFile(path, []byte(before+beginMarker+"\n"+text+endMarker+after), 0o644)
}
