package rig

import (
	"context"
	"fmt"
	"math"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/dustin/go-humanize"
)

// Main runs a command until it ends or is interrupted, and exits with 1 if it fails.
func Main(run func(context.Context) error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// Samples are the figures of repeated runs.
type Samples []float64

// Quantile interpolates between neighbours. It is NaN without samples.
func (s Samples) Quantile(q float64) float64 {
	if len(s) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(s))
	below, part := math.Modf(q * float64(len(s)-1))
	return sorted[int(below)]*(1-part) + sorted[min(int(below)+1, len(s)-1)]*part
}

// Median is NaN without samples.
func (s Samples) Median() float64 { return s.Quantile(0.5) }

// String gives the median, then the lowest and highest sample.
func (s Samples) String() string {
	if len(s) < 2 {
		return Figure(s.Median())
	}
	return fmt.Sprintf("%s (%s–%s)", Figure(s.Median()), Figure(slices.Min(s)), Figure(slices.Max(s)))
}

// Figure rounds to three significant digits, which is more than a timing can claim.
func Figure(x float64) string {
	switch {
	case math.IsNaN(x):
		return "not measured"
	case x == 0:
		return "0"
	}
	last := int(math.Floor(math.Log10(math.Abs(x)))) - 2
	if last < 0 {
		return fmt.Sprintf("%.*f", -last, x)
	}
	return humanize.Comma(int64(math.Round(x/math.Pow10(last)) * math.Pow10(last)))
}

// Table renders Markdown. The first row is the heading.
func Table(rows [][]string) string {
	var b strings.Builder
	for i, row := range rows {
		fmt.Fprintf(&b, "| %s |\n", strings.Join(row, " | "))
		if i == 0 {
			fmt.Fprintf(&b, "|%s\n", strings.Repeat("---|", len(row)))
		}
	}
	return b.String()
}

// Section is the part of a page between "<!-- NAME:begin -->" and "<!-- NAME:end -->".
type Section struct{ Page, Name string }

// Check lets a command fail before it measures, if it could not write its results.
func (s Section) Check() error {
	_, _, err := s.surroundings()
	return err
}

// Rewrite replaces the section and leaves the rest of the page as it is.
func (s Section) Rewrite(content string) error {
	before, after, err := s.surroundings()
	if err != nil {
		return err
	}
	return os.WriteFile(s.Page, []byte(before+"\n\n"+strings.TrimSpace(content)+"\n\n"+after), 0o644)
}

func (s Section) surroundings() (before, after string, err error) {
	page, err := os.ReadFile(s.Page)
	if err != nil {
		return "", "", fmt.Errorf("%w; run the just recipe, which starts in the right folder", err)
	}
	begin, end := "<!-- "+s.Name+":begin -->", "<!-- "+s.Name+":end -->"
	before, rest, _ := strings.Cut(string(page), begin)
	_, after, found := strings.Cut(rest, end)
	if !found {
		return "", "", fmt.Errorf("%s has no place for the results: add %s and then %s", s.Page, begin, end)
	}
	return before + begin, end + after, nil
}
