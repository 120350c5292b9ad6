package main

import "fmt"

// limit is a bound that holds whatever the baseline says.
type limit struct {
	count       string
	least, most int64
}

func exactly(count string, n int64) limit { return limit{count, n, n} }

// atMost also refuses zero, which would mean that nothing was counted.
func atMost(count string, n int64) limit { return limit{count, 1, n} }

func brokenLimits(results []result) []string {
	var broken []string
	for _, r := range results {
		for _, l := range r.limits {
			got := r.counts[l.count]
			if got >= l.least && got <= l.most {
				continue
			}
			allowed := fmt.Sprintf("from %d to %d", l.least, l.most)
			if l.least == l.most {
				allowed = fmt.Sprint(l.most)
			}
			broken = append(broken, fmt.Sprintf("%s: %s: %d, but it must be %s", r.name, l.count, got, allowed))
		}
	}
	return broken
}
