package subscriber

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/postern-outbox/postern/internal/limits"
)

// Outcome is what became of a delivery.
type Outcome int

// The outcomes that [Hooks.Flushed] reports.
const (
	// Succeeded means that the message is deleted.
	Succeeded Outcome = iota
	// Retried means that it failed, spent an attempt and will come back.
	Retried
	// Released means that it will come back with no attempt spent.
	Released
	// DeadLettered means that it moved to the dead letters.
	DeadLettered
	// Lost means that the lease was gone, so nothing was written.
	Lost
)

// String returns the outcome in lower case, fit for a metric's label.
func (o Outcome) String() string {
	names := [...]string{"succeeded", "retried", "released", "dead_lettered", "lost"}
	if o < 0 || int(o) >= len(names) {
		return "outcome_" + strconv.Itoa(int(o))
	}
	return names[o]
}

// directive is an error that tells the subscriber what to do with the message.
type directive struct {
	action action
	delay  time.Duration
	cause  error
}

type action string

const (
	actionRetry  action = "retry requested"
	actionSnooze action = "snoozed"
	actionReject action = "rejected"
	actionPause  action = "pause requested"
)

func (d *directive) Error() string {
	if d.cause == nil {
		return string(d.action)
	}
	return d.cause.Error()
}

func (d *directive) Unwrap() error { return d.cause }

// RetryAfter fails the message like err would, but names the delay before the next attempt.
func RetryAfter(delay time.Duration, err error) error {
	return &directive{action: actionRetry, delay: delay, cause: err}
}

// Snooze brings the message back after delay with no attempt spent. Its key waits with it.
func Snooze(delay time.Duration) error {
	return &directive{action: actionSnooze, delay: delay}
}

// Reject moves the message to the dead letters at once, with err as the reason.
func Reject(err error) error {
	return &directive{action: actionReject, cause: err}
}

// Pause says that no message can be handled for now, because of err. The
// subscriber releases what it holds, with no attempt spent, and tries one message
// at a time, with backoff, until one does not ask for a pause. The first try waits
// for atLeast, which may be zero.
func Pause(atLeast time.Duration, err error) error {
	return &directive{action: actionPause, delay: atLeast, cause: err}
}

// maxDelay keeps a due time far inside what PostgreSQL and time.Duration can hold.
const maxDelay = 100 * 365 * 24 * time.Hour

// verdict is the outcome that a delivery is waiting to have stored.
type verdict struct {
	outcome Outcome
	pause   bool
	delay   time.Duration
	err     error
	reason  string // err as it is stored; empty keeps the message's last error
}

var released = verdict{outcome: Released}

// judge turns a handler's result into a verdict. It runs the user's retry policy
// and Error methods, so the mutex must not be held.
func (c *Config) judge(attempt int, err error) (v verdict) {
	if err == nil {
		return verdict{outcome: Succeeded}
	}
	v = verdict{outcome: Retried, err: err}
	var action action
	if d, ok := errors.AsType[*directive](err); ok {
		action, v.delay = d.action, d.delay
	}
	switch {
	case action == actionSnooze || action == actionPause:
		v.outcome, v.pause = Released, action == actionPause
	case action == actionReject || attempt >= c.MaxAttempts:
		v.outcome = DeadLettered
	case action != actionRetry:
		var again bool
		if v.delay, again = c.Retry(attempt, err); !again {
			v.outcome = DeadLettered
		}
	}
	v.delay = min(max(v.delay, 0), maxDelay)
	if action != actionSnooze {
		v.reason = storable(err.Error())
	}
	return v
}

// storable cuts text to size and replaces what a PostgreSQL text value cannot hold.
func storable(text string) string {
	const replacement, ellipsis = "?", "…"
	if len(text) > limits.ErrorBytes {
		text = strings.ToValidUTF8(text[:limits.ErrorBytes-len(ellipsis)], "") + ellipsis
	}
	if text == "" {
		return "(an error with no text)"
	}
	return strings.ReplaceAll(strings.ToValidUTF8(text, replacement), "\x00", replacement)
}
