package broker

import (
	"strconv"
	"strings"
	"time"

	"github.com/postern-outbox/postern/internal/limits"
	"github.com/postern-outbox/postern/internal/store/admin"
)

// DeadFilter selects dead letters. One must match every field that is set, so
// the zero filter matches all of them.
type DeadFilter struct {
	Queue string
	// IDs are message ids, 10,000 at most. Nil matches any id, and an empty list none.
	IDs []string
	// OlderThan and NewerThan bound the time since the message died, by the database's clock.
	OlderThan, NewerThan time.Duration
	// ErrorContains is plain text to find in the error, in any case.
	ErrorContains string
	// After skips to behind the dead letter with this [DeadLetter.Cursor].
	After string
}

const maxFilterIDs = 10_000

func deadCursor(p admin.DeadPosition) string { return strconv.FormatInt(p.Seq, 36) + "." + p.Queue }

// parse checks the filter and reads its cursor.
func (f DeadFilter) parse() (admin.DeadFilter, error) {
	parsed := admin.DeadFilter{Queue: f.Queue, IDs: f.IDs, OlderThan: f.OlderThan, NewerThan: f.NewerThan, ErrorContains: f.ErrorContains}
	if f.Queue != "" {
		if err := checkQueue(f.Queue); err != nil {
			return parsed, err
		}
	}
	if f.OlderThan < 0 || f.NewerThan < 0 {
		return parsed, invalidf("an age is negative; give the time since the message died")
	}
	if len(f.IDs) > maxFilterIDs {
		return parsed, invalidf("the filter has %d ids; the limit is %d", len(f.IDs), maxFilterIDs)
	}
	for _, text := range append([]string{f.ErrorContains, f.After}, f.IDs...) {
		if !limits.IsText(text) {
			return parsed, invalidf("the filter holds NUL or invalid UTF-8, which no dead letter does; remove it")
		}
	}
	if f.After == "" {
		return parsed, nil
	}
	digits, queue, _ := strings.Cut(f.After, ".")
	seq, err := strconv.ParseInt(digits, 36, 64)
	if err != nil || queue == "" || f.Queue != "" && queue != f.Queue {
		return parsed, invalidf("the cursor does not belong to this listing; start again without it")
	}
	parsed.After = admin.DeadPosition{Queue: queue, Seq: seq}
	return parsed, nil
}
