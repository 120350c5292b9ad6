// Package errtext makes a destination's error fit for a log line, a status or a header.
package errtext

import "strings"

const maxReason = 1000

// Line returns an error's text as one short line, whatever a destination
// put into it.
func Line(err error) string {
	text := err.Error()
	if len(text) > maxReason {
		text = text[:maxReason] + "..."
	}
	return strings.Map(func(r rune) rune {
		if r < ' ' || r >= 0x7f && r < 0xa0 {
			return ' '
		}
		return r
	}, text)
}
