package breaker

import (
	"errors"
	"slices"
	"time"
)

const (
	// maxRun is how many refusals in a row are taken at their word.
	maxRun = 5
	// maxRisked is how many refusals may be final though no success is known to have followed them.
	maxRisked = 10
	// storeLag bounds how late [History.LastFailed] is.
	storeLag = time.Second
)

// refusals tells bad messages from a destination that refuses everything, as it
// does when a secret is wrong. That can start or end in the middle of a call.
//
// A refusal is final either because a success began after the message was
// refused, which such a destination never gives, or as one of maxRisked.
type refusals struct {
	// run counts the refusals since the last success, and since is when the first came.
	run   int
	since time.Time
	// runEnded is when a success last followed a long run from an earlier call,
	// and mended when one last did within the same call.
	runEnded, mended time.Time
	// risked holds the times of the final refusals that no success has followed,
	// and unanswered that of the last such refusal that was postponed.
	risked     []time.Time
	unanswered time.Time
	// excused is the time before which a failure may have been an outage's, so that
	// to be refused after a success is no repeat.
	excused time.Time
}

// succeeded records a call with a success. That answers no refusal that may be newer.
func (r *refusals) succeeded(call Call) {
	if r.run > maxRun {
		r.runEnded = later(r.runEnded, call.Ended)
	}
	if !call.Began.Before(r.unanswered) {
		r.unanswered = time.Time{}
	}
	r.risked = slices.DeleteFunc(r.risked, func(at time.Time) bool { return !call.Began.Before(at) })
	if call.Recovered {
		r.excused = later(r.excused, call.Began)
	}
}

// breakRun ends the run with a success, unless that may be older than its first refusal.
func (r *refusals) breakRun(call Call) {
	if !call.Began.Before(r.since) {
		r.run = 0
	}
}

// risk reports whether one more refusal may be final without proof.
func (r *refusals) risk(call Call) bool {
	if len(r.risked) == maxRisked {
		return false
	}
	r.risked = append(r.risked, call.Ended)
	return true
}

// refusal is a try that was refused.
type refusal struct {
	*Try
	// followed means that a later success in the call began after it, and ragged
	// that it may be the last of a long run, wherever it stands in the batch.
	followed, ragged bool
}

// weigh decides which of the call's refusals are final. They come proven if a
// success has followed their last failure. sawTrouble is whether this process knew
// of a failure before the call.
func (r *refusals) weigh(call Call, tries []Try, sawTrouble bool) {
	lastSuccess := -1
	for i := range tries {
		if tries[i].Err == nil {
			lastSuccess = i
		}
	}
	var short, long, run []refusal
	endRun := func() {
		if r.run > maxRun {
			long = append(long, run...)
		} else {
			short = append(short, run...)
		}
		run = run[:0]
	}
	for i := range tries {
		t := refusal{Try: &tries[i], followed: i < lastSuccess}
		if t.Err == nil {
			if endRun(); len(short)+len(long) > 0 {
				r.run = 0
			}
			r.breakRun(call)
		}
		if t.failure.Class != Refused {
			continue
		}
		if c, ok := errors.AsType[*Concurrent](t.Err); ok {
			t.followed, t.ragged = c.Followed, call.Began.Before(r.runEnded)
		}
		if t.proven = !t.ragged && r.repeated(call, t.Try); t.proven {
			continue
		}
		if r.run == 0 {
			r.since = call.Ended
		}
		if r.run++; t.Failures > t.Attempts && !sawTrouble {
			// It may come from a run that another process saw. Every restart and
			// every further process would otherwise dead-letter a few more.
			r.run += maxRun
		}
		run = append(run, t)
	}
	endRun()
	if r.run > maxRun {
		r.mended = time.Time{}
	} else if len(long) > 0 {
		r.mended = call.Ended
	}
	// A few short runs beside a long one are its edge.
	if len(short) > len(long) {
		for _, t := range short {
			t.proven = !t.ragged && (t.followed || r.risk(call))
		}
	}
	if slices.ContainsFunc(append(short, long...), func(t refusal) bool { return !t.proven && !t.followed }) {
		r.unanswered = later(r.unanswered, call.Ended)
	}
}

// repeated reports whether a refusal is final because the message was refused before.
func (r *refusals) repeated(call Call, t *Try) bool {
	mended := !t.LastFailed.IsZero() && t.LastFailed.Before(r.mended.Add(storeLag))
	if !t.proven && !mended {
		return false
	}
	sure := (t.proven || r.unanswered.IsZero()) && r.run <= maxRun && !t.LastFailed.Before(r.excused)
	return sure || r.risk(call)
}
