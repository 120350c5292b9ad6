package breaker

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

var errBoom = errors.New("boom")

// lab is a breaker with a clock, and the histories that a source would keep.
type lab struct {
	Breaker
	policy    Policy
	now       time.Time
	histories map[uint64]History
	nextID    uint64
}

func newLab() *lab {
	return &lab{now: time.Unix(1e9, 0), histories: map[uint64]History{}, policy: Policy{
		MaxAttempts: 3,
		Retry:       func(n int, _ error) (time.Duration, bool) { return time.Second << min(n-1, 8), true },
	}}
}

// answers has a letter for each thing that a handler or sink can say.
var answers = map[rune]error{
	'.': nil, 'e': errBoom, 'x': &Failure{Class: Rejected, Err: errBoom},
	'f': &Failure{Class: Failed, Err: errBoom}, 'r': &Failure{Class: Refused, Err: errBoom},
	'u': &Failure{Class: Unavailable, Err: errBoom}, 'w': &Failure{Class: Unavailable, Wait: time.Minute, Err: errBoom},
	'c': &Failure{Class: Refused, Err: &Concurrent{Err: errBoom, Followed: true}},
}

// judge makes a call with the messages from id on, and returns a letter for each fate:
// "." for done, then postponed, retried or dead.
func (l *lab) judge(call Call, id uint64, letters string) (fates string, tries []Try) {
	for i, letter := range letters {
		tries = append(tries, Try{ID: id + uint64(i), History: l.histories[id+uint64(i)], Err: answers[letter]})
	}
	l.nextID = max(l.nextID, id+uint64(len(letters)))
	l.now = l.now.Add(time.Millisecond)
	call.Ended = l.now
	l.Judge(l.policy, call, tries)
	for _, t := range tries {
		fates += map[Fate]string{Done: ".", Postponed: "P", Retried: "R", Dead: "D"}[t.Fate]
		h := History{Attempts: t.Attempts + strings.Count(fates[len(fates)-1:], "R"), Failures: t.Failures + 1, FirstFailed: t.firstFailed(l.now), LastFailed: l.now}
		l.histories[t.ID] = h
	}
	l.now = l.now.Add(time.Millisecond)
	return fates, tries
}

func (l *lab) write(letters string) string { return l.again(l.nextID, letters) }

func (l *lab) again(id uint64, letters string) string {
	fates, _ := l.judge(Call{Began: l.now}, id, letters)
	return fates
}

func (l *lab) isOpen() bool {
	open, _ := l.State()
	return open
}

// probe waits for the next probe of one kind, answers all its messages alike, and returns its wait and size.
func (l *lab) probe(kind Kind, letter string) (time.Duration, int) {
	var available [Kinds]time.Time
	available[New+Returned-kind] = l.now.Add(24 * time.Hour)
	probe, at := l.NextProbe(l.now, available, 500)
	wait, id := at.Sub(l.now), uint64(0)
	if l.now = at; kind == New {
		id = l.nextID
	}
	l.judge(Call{Began: l.now, Probe: probe}, id, strings.Repeat(letter, probe.Size))
	return wait, probe.Size
}

func TestFirstFailures(t *testing.T) {
	for _, c := range []struct{ why, writes, want string }{
		{"a handler's answers always count", "e x ee", "R D RR"},
		{"an outage never counts", "u .u w", "P .P P"},
		{"a sink's failure needs a success in its write", "f . f f.", "P . P R."},
		{"a few refusals are final", "rr r rr r", "DD D DD P"},
		{"a success starts the count again", "rrrr . rrrr", "DDDD . DDDD"},
		{"refusals among successes are final", "r.r.rr.r.r.rrr.r", "D.D.DD.D.D.DDD.D"},
		{"a run is an outage", "rrrrrr r", "PPPPPP P"},
		{"a run can start within a write, raggedly", "...r.rrrrrrr", "...P.PPPPPPP"},
		{"and end within one", "rrrrrrr rr.r...", "PPPPPPP PP.P..."},
	} {
		l := newLab()
		var got []string
		for letters := range strings.FieldsSeq(c.writes) {
			got = append(got, l.write(letters))
		}
		require.Equal(t, c.want, strings.Join(got, " "), c.why)
	}
}

func TestAFailureCountsOnceForEachSuccessSinceTheLast(t *testing.T) {
	l := newLab()
	require.Equal(t, "PP", l.write("f")+l.again(0, "f"))
	for _, want := range []string{"RP", "RP"} {
		l.write(".")
		require.Equal(t, want, l.again(0, "f")+l.again(0, "f"))
	}
	l.write(".")
	require.Equal(t, "D", l.again(0, "f"))
}

func TestPostponedRefusalsAreFinalOnlyAfterANewSuccess(t *testing.T) {
	l := newLab()
	underWay := Call{Began: l.now}
	l.write("rrrrrrrr")
	l.judge(underWay, 100, "...")
	require.Equal(t, "PPP", l.again(0, "rr")+l.write("r"), "that success may have been the last")
	l.write(".")
	require.Equal(t, "DDDDDDDD", l.again(0, "rrrrrrrr"))
}

func TestARunThatEndsInSuccessesIsFinalWhenRepeated(t *testing.T) {
	l := newLab()
	require.Equal(t, "PPPPPPP..", l.write("rrrrrrr.."))
	require.Equal(t, "DDDDDDD", l.again(0, "rrrrrrr"))
}

func TestAnotherProcessDeadLettersNothingOfARun(t *testing.T) {
	l, other := newLab(), newLab()
	other.write(".")
	l.now = other.now
	l.write("rrrrrrrr")
	other.now, other.histories = l.now, l.histories
	require.Equal(t, "PPP", other.again(0, "r")+other.again(1, "r")+other.again(2, "r"))
	_, trouble := other.State()
	require.Equal(t, &Outage{Err: answers['r'], Refusing: true}, trouble)
}

func TestOneMessageBacksOffAndOpensNothing(t *testing.T) {
	for letter, want := range map[string][]time.Duration{
		"f": {time.Second, 2 * time.Second, 4 * time.Second},
		"u": {50 * time.Millisecond, 50 * time.Millisecond, 50 * time.Millisecond},
	} {
		l := newLab()
		var delays []time.Duration
		for range 40 {
			_, tries := l.judge(Call{Began: l.now}, 0, letter)
			delays, l.now = append(delays, tries[0].Delay), l.now.Add(tries[0].Delay)
		}
		require.Equal(t, want, delays[:3])
		require.GreaterOrEqual(t, delays[39], 29*time.Second)
		open, trouble := l.State()
		require.False(t, open)
		require.ErrorIs(t, trouble, errBoom)
	}
}

func TestAnUnavailableMessageAmongSuccessesBacksOffAsConfigured(t *testing.T) {
	l := newLab()
	l.write("uu")
	var last time.Duration
	for range 12 {
		l.write(".")
		_, tries := l.judge(Call{Began: l.now}, 0, "uu")
		require.False(t, l.isOpen())
		require.GreaterOrEqual(t, tries[0].Delay, max(last, time.Second))
		last, l.now = tries[0].Delay, l.now.Add(tries[0].Delay)
	}
	require.Equal(t, 256*time.Second, last)
}

func TestProbingSlowsAsAnOutageLasts(t *testing.T) {
	l := newLab()
	l.write(strings.Repeat("u", 40))
	began, probes := l.now, 0
	for l.now.Sub(began) < time.Hour {
		lasted := l.now.Sub(began)
		wait, size := l.probe(Returned, "u")
		require.LessOrEqual(t, wait, min(max(lasted/4+15*time.Millisecond, 50*time.Millisecond), 30*time.Second))
		require.LessOrEqual(t, size, maxRepeats)
		probes++
	}
	require.Less(t, probes, 160)

	wait, _ := l.probe(New, ".")
	require.Zero(t, wait, "a new message waits for no other kind")
	require.False(t, l.isOpen())
}

func TestAnOutageThatIsOverDelaysNoMessage(t *testing.T) {
	// outage returns after a minute of one, with a write that began in it and is slow to fail.
	outage := func() (*lab, Call) {
		l := newLab()
		for range 10 {
			l.again(0, "uu")
			l.now = l.now.Add(6 * time.Second)
		}
		slow := Call{Began: l.now}
		l.now = l.now.Add(15 * time.Second)
		return l, slow
	}
	l, slow := outage()
	l.write(".")
	_, tries := l.judge(slow, 0, "uuuu")
	for _, try := range tries {
		require.Equal(t, 50*time.Millisecond, try.Delay, "the breaker has closed since it began")
	}
	require.False(t, l.isOpen())

	l, slow = outage()
	_, tries = l.judge(slow, 0, "u")
	require.Less(t, tries[0].Delay, time.Second, "it has done its waiting in the write")

	l, _ = outage()
	l.write(".")
	_, tries = l.judge(Call{Began: l.now}, 0, "u")
	require.Less(t, tries[0].Delay, 19*time.Second, "a destination may come back in parts")
}

func TestProbesTakeTurns(t *testing.T) {
	l := newLab()
	l.write("ff")
	for _, want := range []Kind{New, Returned, New, Returned} {
		l.now = l.now.Add(time.Minute)
		probe, _ := l.NextProbe(l.now, [Kinds]time.Time{}, 1)
		require.Equal(t, want, probe.Kind)
		l.judge(Call{Began: l.now, Probe: probe}, l.nextID, "f")
	}
}

func TestProbesOfUntriedMessagesGrow(t *testing.T) {
	l := newLab()
	l.write("ff")
	for _, want := range []int{1, 2, 4, 8, 16, 32, 64, 128, 256, 500, 500} {
		_, size := l.probe(New, "f")
		require.Equal(t, want, size)
	}
}

func TestRetryAfterHoldsEveryMessageBack(t *testing.T) {
	l := newLab()
	l.write("w.")
	l.write(".")
	require.True(t, l.isOpen(), "a write under way does not end the wait")
	wait, _ := l.probe(New, ".")
	require.InDelta(t, time.Minute, wait, float64(10*time.Millisecond))
	require.False(t, l.isOpen())
}

func TestAHandlersErrorEndsItsPause(t *testing.T) {
	l := newLab()
	l.write("uu")
	l.probe(New, "e")
	require.False(t, l.isOpen())
}

func TestTheLastTryFallsAtTheDeadline(t *testing.T) {
	for _, letter := range []string{"e", "f", "u", "w"} {
		l := newLab()
		l.policy.MaxAttempts, l.policy.GiveUpAfter = 100, 10*time.Second
		for began := l.now; ; {
			_, tries := l.judge(Call{Began: l.now}, 0, letter)
			if tries[0].Fate == Dead {
				require.InDelta(t, 10*time.Second, l.now.Sub(began), float64(10*time.Millisecond), letter)
				require.EqualError(t, tries[0].Err, "gave up after 10s: boom")
				break
			}
			l.now = l.now.Add(tries[0].Delay)
		}
	}
}

func TestTroubleEndsWhenItsMessagesDoNotComeBack(t *testing.T) {
	l := newLab()
	l.write("ff")
	l.Idle(l.now.Add(time.Second))
	require.True(t, l.isOpen())
	l.Idle(l.now.Add(time.Second + overdue))
	open, trouble := l.State()
	require.False(t, open)
	require.NoError(t, trouble)
}
