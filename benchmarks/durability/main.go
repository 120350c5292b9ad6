// Command durability measures what each durability choice gains, and rewrites
// the table in docs/performance.md.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"

	"github.com/postern-outbox/postern/benchmarks/internal/rig"
	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/migrations"
)

const runs = 3

var section = rig.Section{Page: "docs/performance.md", Name: "durability"}

func main() {
	scale := flag.Float64("scale", 1, "multiply every size and duration; the page is rewritten only at 1")
	flag.Parse()
	if flag.NArg() > 0 || !(*scale >= 0.01 && *scale <= 10) {
		fmt.Fprintln(os.Stderr, "the only argument is -scale, from 0.01 to 10")
		os.Exit(2)
	}
	rig.Main(func(ctx context.Context) error {
		if *scale == 1 {
			if err := section.Check(); err != nil {
				return err
			}
		}
		report, err := measureAll(ctx, *scale)
		if err != nil {
			return err
		}
		fmt.Println(report)
		if *scale != 1 {
			return nil
		}
		return section.Rewrite(report)
	})
}

func measureAll(ctx context.Context, scale float64) (string, error) {
	alone, err := pgserver.Start(ctx, rig.TimedServer)
	if err != nil {
		return "", err
	}
	defer alone.Close()
	primary, err := pgserver.Start(ctx, rig.TimedServer)
	if err != nil {
		return "", err
	}
	defer primary.Close()
	standby, err := primary.Standby(ctx, pgserver.StandbyConfig{Synchronous: true})
	if err != nil {
		return "", err
	}
	defer standby.Close()

	rates := make([]rig.Samples, len(steps))
	for round := range runs {
		for i, s := range steps {
			server := alone
			if s.install == withStandby {
				server = primary
			}
			rate, err := measure(ctx, server, s, scale)
			if err != nil {
				return "", fmt.Errorf("%s: %w", s.choice, err)
			}
			fmt.Fprintf(os.Stderr, "run %d  %9s messages/s  %s\n", round+1, rig.Figure(rate), s.choice)
			rates[i] = append(rates[i], rate)
		}
	}

	table := [][]string{{"Choice", "Messages/s", "Gain"}}
	var safe float64
	for i, s := range steps {
		gain := rig.Figure(rates[i].Median()/safe) + " ×"
		if s.reference {
			safe, gain = rates[i].Median(), "1 ×"
		}
		table = append(table, []string{s.choice, rates[i].String(), gain})
	}
	return fmt.Sprintf(`%s
Measured by `+"`just bench-durability`"+` on %s.
Each figure is the median of %d interleaved runs, with the lowest and the highest: 256-byte payloads, one publisher or one
subscriber with an empty handler. A gain is against the nearest "1 ×" above it. The standby shares the primary's cores and disk,
so it adds no network delay. The slower the disk's flush, the more each step gains.`, rig.Table(table), rig.Machine(alone), runs), nil
}

func measure(ctx context.Context, server *pgserver.Server, s step, scale float64) (rate float64, err error) {
	db, err := rig.NewDatabase(ctx, server)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, db.Drop(ctx)) }()
	pool, err := db.Pool(ctx, 3)
	if err != nil {
		return 0, err
	}
	if _, err := migrations.Up(ctx, pool, migrations.Config{Unlogged: s.install == unlogged}); err != nil {
		return 0, err
	}
	load := rig.Load{Messages: max(int(float64(s.messages)*scale), 1)}
	tally := rig.NewTally(load)
	took, err := s.work(ctx, pool, load, tally)
	if err != nil {
		return 0, err
	}
	return float64(load.Messages) / took.Seconds(), tally.Check(load.Messages)
}
