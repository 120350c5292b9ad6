package streamsource

import (
	"cmp"
	"slices"
	"time"

	"github.com/postern-outbox/postern/internal/breaker"
)

// delivery is a stream's message between its fetch and its acknowledgement.
type delivery struct {
	Message
	sequence uint64
	size     int64
	// reply is empty once the consumer that delivered the message is gone. Its
	// successor would take the acknowledgement for another message's.
	reply   string
	history breaker.History
	due     time.Time
	// touched is when the server's AckWait last began.
	touched time.Time
	// condemned is set once storing the message's dead letter has failed.
	condemned bool
}

func (d *delivery) untried() bool { return d.history.Failures == 0 }

func (d *delivery) failedAt(t time.Time) {
	if d.untried() {
		d.history.FirstFailed = t
	}
	d.history.Failures++
	d.history.LastFailed = t
}

// window holds the deliveries that one relay is responsible for, and hands them
// out in batches that keep the order of each key.
type window struct {
	// batchSize and batchBytes bound a batch; size and maxBytes the window.
	batchSize, size      int
	batchBytes, maxBytes int64

	// waiting is in the order of the stream, unless disordered is set.
	waiting    []*delivery
	disordered bool
	// held has every delivery that can be acknowledged, waiting or being written.
	held     map[uint64]*delivery
	count    int
	bytes    int64
	busyKeys map[string]bool
	// stretch allows one fetch past the window's size. A failing message spends
	// attempts only while others succeed, so a window full of it and its key's
	// later messages would otherwise never move again.
	stretch bool
	// maxPending is the consumer's limit on unacknowledged messages, if it is positive.
	maxPending int
	// failed is set by a failure, and cleared by the stretch that follows it.
	failed bool
}

// tryStretch allows one more fetch, and reports whether it did. The last quarter of
// what may be held goes at one fetch per failure: a failing message needs a success
// between any two of its attempts, and could get none if that room were used up first.
func (w *window) tryStretch() bool {
	low := w.bytes >= w.maxBytes*3/2 || w.maxPending > 0 && w.count >= w.maxPending*3/4
	if w.stretch || low && !w.failed || w.hasUntried() {
		return false
	}
	w.stretch, w.failed = true, false
	return true
}

// add takes a delivery in, unless it repeats one that is held.
func (w *window) add(d *delivery) {
	if twin := w.held[d.sequence]; twin != nil {
		if twin.Position == d.Position {
			twin.reply, twin.touched = d.reply, d.touched
			return
		}
		twin.reply = ""
	}
	w.held[d.sequence] = d
	w.count++
	w.bytes += d.size
	w.enqueue(d)
}

func (w *window) enqueue(d *delivery) {
	if n := len(w.waiting); n > 0 && inStreamOrder(w.waiting[n-1], d) > 0 {
		w.disordered = true
	}
	w.waiting = append(w.waiting, d)
}

func inStreamOrder(a, b *delivery) int {
	if (a.reply == "") != (b.reply == "") {
		return cmp.Compare(a.reply, b.reply) // An earlier consumer's come first.
	}
	return cmp.Compare(a.sequence, b.sequence)
}

// room returns how many messages to fetch now.
func (w *window) room() int {
	switch free := w.size - w.count; {
	case w.bytes < w.maxBytes && free >= w.batchSize:
		return w.batchSize
	case w.stretch && w.bytes < 2*w.maxBytes:
		return max(1, w.batchSize/4)
	}
	return 0
}

// leaders calls yield with each waiting delivery that no other of its key is ahead of.
func (w *window) leaders(yield func(*delivery) bool) {
	w.sort()
	led := map[string]bool{}
	for _, d := range w.waiting {
		if d.Key != "" && (w.busyKeys[d.Key] || led[d.Key]) {
			continue
		}
		if led[d.Key] = true; !yield(d) {
			return
		}
	}
}

// hasUntried reports whether a delivery that has not failed could be written next.
func (w *window) hasUntried() bool {
	for d := range w.leaders {
		if d.untried() {
			return true
		}
	}
	return false
}

// longestDue selects the n failed deliveries whose retries have been due for longest.
func (w *window) longestDue(now time.Time, n int) func(*delivery) bool {
	var due []*delivery
	for d := range w.leaders {
		if !d.untried() && !d.due.After(now) {
			due = append(due, d)
		}
	}
	slices.SortStableFunc(due, func(a, b *delivery) int { return a.due.Compare(b.due) })
	chosen := map[*delivery]bool{}
	for _, d := range due[:min(n, len(due))] {
		chosen[d] = true
	}
	return func(d *delivery) bool { return chosen[d] }
}

func (w *window) sort() {
	if w.disordered {
		slices.SortStableFunc(w.waiting, inStreamOrder)
		w.disordered = false
	}
}

// take returns the next batch that may be written, and if there is none, when a
// retry is next due. It takes only the wanted deliveries, unless wanted is nil.
func (w *window) take(now time.Time, size int, wanted func(*delivery) bool) (batch []*delivery, nextDue time.Time) {
	w.sort()
	var bytes int64
	var stuck map[string]bool
	kept := w.waiting[:0]
	for i, d := range w.waiting {
		if len(batch) == size || len(batch) > 0 && bytes+d.size > w.batchBytes {
			kept = append(kept, w.waiting[i:]...)
			break
		}
		switch {
		case d.Key != "" && (w.busyKeys[d.Key] || stuck[d.Key]):
		case d.due.After(now) || wanted != nil && !wanted(d):
			if d.due.After(now) && (nextDue.IsZero() || d.due.Before(nextDue)) {
				nextDue = d.due
			}
			if stuck == nil {
				stuck = map[string]bool{}
			}
			stuck[d.Key] = true
		default:
			if batch == nil {
				batch = make([]*delivery, 0, min(size, len(w.waiting)-i))
			}
			batch, bytes = append(batch, d), bytes+d.size
			continue
		}
		kept = append(kept, d)
	}
	clear(w.waiting[len(kept):])
	w.waiting = kept
	for _, d := range batch {
		if d.Key != "" {
			w.busyKeys[d.Key] = true
		}
	}
	return batch, nextDue
}

// putBack ends the write of a delivery that must be written again.
func (w *window) putBack(d *delivery) {
	delete(w.busyKeys, d.Key)
	w.enqueue(d)
}

// remove ends the write of a delivery that is done with.
func (w *window) remove(d *delivery) {
	delete(w.busyKeys, d.Key)
	if d.reply != "" {
		delete(w.held, d.sequence)
	}
	w.count--
	w.bytes -= d.size
}

// disown gives up acknowledging what is held. It is still written.
func (w *window) disown() {
	for _, d := range w.held {
		d.reply = ""
	}
	clear(w.held)
}
