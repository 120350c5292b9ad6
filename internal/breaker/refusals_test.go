package breaker

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// webhook simulates concurrent writes to a destination, which takes the
// requests of each in any order.
type webhook struct {
	*lab
	rng *rand.Rand
	// answer gives a letter of answers.
	answer   func(id uint64) rune
	underWay []*request
	waiting  []uint64
	dead     []uint64
}

// request is a write under way.
type request struct {
	call  Call
	tries []Try
	// left holds the places that have no answer, in the order that they will get one.
	left []int
}

func newWebhook(seed uint64) *webhook {
	return &webhook{lab: newLab(), rng: rand.New(rand.NewPCG(seed, 0))}
}

func (w *webhook) begin(ids []uint64) {
	r := &request{call: Call{Began: w.now}, left: w.rng.Perm(len(ids))}
	for _, id := range ids {
		r.tries = append(r.tries, Try{ID: id, History: w.histories[id]})
	}
	w.underWay = append(w.underWay, r)
}

// take returns up to n postponed messages, or n new ones.
func (w *webhook) take(n int, returned bool) (ids []uint64) {
	if returned {
		n = min(n, len(w.waiting))
		ids, w.waiting = w.waiting[:n:n], w.waiting[n:]
		return ids
	}
	for range n {
		ids, w.nextID = append(ids, w.nextID), w.nextID+1
	}
	return ids
}

// run takes steps, each of which begins a write or answers a request.
func (w *webhook) run(steps int) {
	for range steps {
		if len(w.underWay) == 0 || len(w.underWay) < 4 && w.rng.IntN(8) == 0 {
			w.begin(w.take(1+w.rng.IntN(1<<w.rng.IntN(8)), len(w.waiting) > 0 && w.rng.IntN(2) == 0))
		}
		w.step()
	}
}

func (w *webhook) finish() {
	for len(w.underWay) > 0 {
		w.step()
	}
}

func (w *webhook) step() {
	w.now = w.now.Add(time.Millisecond)
	n := w.rng.IntN(len(w.underWay))
	r := w.underWay[n]
	t := &r.tries[r.left[0]]
	switch letter := w.answer(t.ID); letter {
	case 'r':
		t.Err = &Failure{Class: Refused, Err: &Concurrent{Err: errBoom}}
	case '.':
		for _, earlier := range r.tries {
			if c, ok := errors.AsType[*Concurrent](earlier.Err); ok {
				c.Followed = true
			}
		}
	default:
		t.Err = answers[letter]
	}
	if r.left = r.left[1:]; len(r.left) > 0 {
		return
	}
	w.underWay, r.call.Ended = slices.Delete(w.underWay, n, n+1), w.now
	w.Judge(w.policy, r.call, r.tries)
	for _, t := range r.tries {
		if t.Fate == Dead {
			w.dead = append(w.dead, t.ID)
		} else if t.Fate != Done {
			late := time.Duration(w.rng.IntN(20)) * time.Millisecond
			w.histories[t.ID] = History{Failures: t.Failures + 1, FirstFailed: t.firstFailed(w.now), LastFailed: w.now.Add(late)}
			w.waiting = append(w.waiting, t.ID)
		}
	}
}

func always(letter rune) func(uint64) rune { return func(uint64) rune { return letter } }

func TestRefusingEverythingKillsFewMessages(t *testing.T) {
	// Each outage but the last leaves a backlog, of which some is delivered before the next.
	for _, outages := range []string{"r", "ur", "fr", "rr"} {
		for seed := range uint64(60) {
			w := newWebhook(seed)
			for _, letter := range outages {
				w.answer = always('.')
				if w.run(1 + w.rng.IntN(300)); len(w.waiting) > 0 {
					w.again(w.take(1, true)[0], ".")
				}
				w.answer, w.dead = always(letter), nil
				w.run(1500)
			}
			w.answer = always('.')
			w.run(500)
			require.LessOrEqual(t, len(w.dead), 10, "outages %q, seed %d", outages, seed)
		}
	}
}

func TestBadMessagesAreDeadByTheirNextTryAfterASuccess(t *testing.T) {
	for seed := range uint64(60) {
		w := newWebhook(seed)
		every := 2 + seed%20
		w.answer = func(id uint64) rune { return map[bool]rune{true: 'r', false: '.'}[id%every == 0] }
		w.run(1000)
		w.finish()
		bad := int((w.nextID + every - 1) / every)
		w.now = w.now.Add(time.Second)
		w.write(".")
		if len(w.waiting) > 0 {
			w.begin(w.take(len(w.waiting), true))
			w.finish()
		}
		require.Len(t, w.dead, bad, "seed %d", seed)
	}
}

func TestManyRefusalsAmongSuccessesAreFinalAtOnce(t *testing.T) {
	for _, letters := range []string{"r..", "c.."} {
		require.Equal(t, strings.Repeat("D..", 100), newLab().write(strings.Repeat(letters, 100)))
	}
}
