//go:build linux

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

const verdictFile = "verdict.md"

// saveVerdict writes all that is known of the run so far beside its logs.
func (r *report) saveVerdict(outcome string) error {
	var b strings.Builder
	fmt.Fprintf(&b, "# Fault run with seed %d\n\n    %s\n\n## Outcome\n\n", r.options.seed, r.options.command)
	for line := range strings.Lines(outcome) {
		b.WriteString("    " + line)
	}
	b.WriteString("\n")
	if r.judged() {
		b.WriteString("\n## Counts\n\n" + r.markdown())
	}
	b.WriteString("\n## Episodes\n\n| Episode | Faults | PgBouncer | Drained | Repaired | Resumed in s | Slowest | Machine |\n|--:|---|---|---|---|--:|---|---|\n")
	for i, e := range r.episodes {
		var strikes []string
		for _, s := range e.strikes {
			strikes = append(strikes, fmt.Sprintf("`%s` %s to %s", s.name, s.began, s.ended))
		}
		resumed, slowest := "", ""
		if r.judged() {
			resumed, slowest = fmt.Sprintf("%.1f", r.Verdicts[i].Resumed.Seconds()), r.Verdicts[i].Slowest
		}
		drained, repaired := "no", "no"
		if e.drained != 0 {
			drained = e.drained.String()
		}
		if e.repaired {
			repaired = e.Until.String()
		}
		fmt.Fprintf(&b, "| %d | %s | %t | %s | %s | %s | %s | %s |\n",
			i+1, strings.Join(strikes, ", "), e.pooled, drained, repaired, resumed, slowest, e.strain)
	}
	return os.WriteFile(filepath.Join(r.options.dir, verdictFile), []byte(b.String()), 0o600)
}
