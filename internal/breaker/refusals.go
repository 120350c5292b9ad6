package breaker

import "time"

const (
	// maxRun is how many refusals in a row are taken at their word.
	maxRun = 5
	// storeLag bounds how late [History.LastFailed] is.
	storeLag = time.Second
)

// refusals tells bad messages from a destination that refuses everything, as it
// does when a secret is wrong. That can start or end in the middle of a call.
type refusals struct {
	// run counts the refusals since the last success, and since is when the first came.
	run   int
	since time.Time
	// mended is when a success last followed a long run within one call.
	mended time.Time
}

// succeeded ends the run, unless the success may be older than its first refusal.
func (r *refusals) succeeded(call Call) {
	if !call.Began.Before(r.since) {
		r.run = 0
	}
}

// weigh proves the call's refusals that are not part of a long run. sawTrouble is
// whether this process knew of a failure before the call.
func (r *refusals) weigh(call Call, tries []Try, sawTrouble bool) {
	var short, run []*Try
	long := 0
	endRun := func() {
		if r.run > maxRun {
			long += len(run)
		} else {
			short = append(short, run...)
		}
		run = run[:0]
	}
	sawRefusal := false
	for i := range tries {
		switch t := &tries[i]; {
		case t.Err == nil:
			if endRun(); sawRefusal {
				r.run = 0
			}
			r.succeeded(call)
		case t.failure.Class != Refused || t.proven:
		case !t.LastFailed.IsZero() && t.LastFailed.Before(r.mended.Add(storeLag)):
			t.proven = true
		default:
			if r.run == 0 {
				r.since = call.Ended
			}
			if r.run++; t.Failures > t.Attempts && !sawTrouble {
				// It may come from a run that another process saw. Every restart and
				// every further process would otherwise dead-letter a few more.
				r.run += maxRun
			}
			run, sawRefusal = append(run, t), true
		}
	}
	endRun()
	if r.run > maxRun {
		r.mended = time.Time{}
	} else if long > 0 {
		r.mended = call.Ended
	}
	// Requests run side by side, so the edge of a long run is ragged.
	if len(short) > long {
		for _, t := range short {
			t.proven = true
		}
	}
}
