package main

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/postern-outbox/postern/benchmarks/internal/rig"
)

// page renders the measured workloads as Markdown.
func page(chosen []workload, all results) string {
	var machines, missing, wins, parts []string
	table := [][]string{{"Workload", "Postern", "Compared with", "Its figure", "Ratio"}}
	for _, w := range chosen {
		r, measured := all[w.name]
		if !measured {
			missing = append(missing, "`"+w.name+"`")
			continue
		}
		if !slices.Contains(machines, r.Machine) {
			machines = append(machines, r.Machine)
		}
		for _, row := range w.rows {
			table = append(table, row.lines(r)...)
			wins = append(wins, row.peersWins(r)...)
		}
		if w.soak != nil {
			parts = append(parts, soakReport(w.title, r.Series[w.soak.name]))
		}
	}
	if len(table) > 1 {
		verdict := "No peer wins a workload of this table."
		if len(wins) > 0 {
			verdict = "Where a peer wins:\n\n" + strings.Join(wins, "\n")
		}
		parts = slices.Insert(parts, 0, rig.Table(table), verdict)
	}
	if len(machines) > 0 {
		parts = slices.Insert(parts, 0, "Measured on "+strings.Join(machines, "; and on ")+".")
	}
	if len(missing) > 0 {
		parts = append(parts, "Not measured: "+strings.Join(missing, ", ")+".")
	}
	for i := range parts {
		parts[i] = strings.TrimSpace(parts[i])
	}
	return strings.Join(parts, "\n\n")
}

func (r row) isTime() bool { return r.metric == medianLatency || r.metric == p99Latency }

func (r row) ratio(got result, c comparison) float64 {
	return got.samples(r.postern, r.metric).Median() / got.samples(c.series, r.metric).Median()
}

func (r row) lines(got result) [][]string {
	own := got.samples(r.postern, r.metric)
	first := []string{r.title + ", " + string(r.metric), own.String()}
	var lines [][]string
	for _, c := range r.beside {
		ratio := r.ratio(got, c)
		if math.IsNaN(ratio) {
			continue
		}
		lines = append(lines, append(first, c.label, got.samples(c.series, r.metric).String(), fmt.Sprintf("%.2f ×", ratio)))
		first = []string{"", ""}
	}
	if lines == nil {
		lines = append(lines, append(first, "", "", ""))
	}
	return lines
}

func (r row) peersWins(got result) []string {
	var wins []string
	for _, c := range r.beside {
		lead := 1 / r.ratio(got, c)
		if r.isTime() {
			lead = 1 / lead
		}
		if c.series.rival && lead > 1 {
			wins = append(wins, fmt.Sprintf("- %s, %s: %s is %.2f times as fast.", r.title, r.metric, c.label, lead))
		}
	}
	return wins
}

// soakReport has a column per minute, which is how often autovacuum visits.
func soakReport(title string, f figures) string {
	const minutes = 5
	byMinute := func(m metric) (values []float64) {
		for minute := range slices.Chunk(f[m], soakStretches/minutes) {
			if m == p99Latency {
				values = append(values, minute.Median())
			} else {
				values = append(values, slices.Max(minute))
			}
		}
		return values
	}
	heading := []string{"Up to"}
	for _, seconds := range byMinute(elapsed) {
		heading = append(heading, fmt.Sprintf("%.0f s", seconds))
	}
	table := [][]string{heading}
	line := func(label string, values []float64) {
		cells := []string{label}
		for _, v := range values {
			cells = append(cells, rig.Figure(v))
		}
		table = append(table, cells)
	}
	for _, m := range []metric{tableSize, indexSize} {
		line(string(m), byMinute(m))
	}
	line("ms p99, median stretch", byMinute(p99Latency))
	var worst []float64
	for minute := range slices.Chunk(f[p99Latency], soakStretches/minutes) {
		worst = append(worst, slices.Max(minute))
	}
	line("ms p99, worst stretch", worst)
	return fmt.Sprintf("%s: %s messages/s of a peak of %s.\n\n%s", title, f[rate], f[peakRate], rig.Table(table))
}
