package lanes

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

type message struct {
	Entry[*message]
	n      int
	key    string
	passed bool // it ran and succeeded
}

// model drives a backlog as a subscriber would, and checks it against plain lists.
type model struct {
	t *testing.T
	*Backlog[*message]
	all      []*message
	batches  [][]*message
	released []int
	// spoiled holds the keys with a message that did not succeed, until their lanes are swept.
	spoiled map[string]int
}

func newModel(t *testing.T) *model {
	m := &model{t: t, spoiled: map[string]int{}}
	m.Backlog = New(func(msg *message) {
		require.NotContains(t, m.released, msg.n, "released twice")
		m.released = append(m.released, msg.n)
		m.spoil(msg)
	})
	return m
}

func (m *model) spoil(msg *message) {
	if first, ok := m.spoiled[msg.key]; msg.key != "" && (!ok || msg.n < first) {
		m.spoiled[msg.key] = msg.n
	}
}

func (m *model) message(key string, isolation Isolation) *message {
	msg := &message{n: len(m.all), key: key}
	msg.Message, msg.Isolation = msg, isolation
	m.all = append(m.all, msg)
	return msg
}

func (m *model) add(key string, isolation Isolation) *message {
	msg := m.message(key, isolation)
	m.Add(&msg.Entry, key, time.Time{})
	return msg
}

func (m *model) in(state State) []*message {
	return slices.DeleteFunc(slices.Clone(m.all), func(msg *message) bool { return msg.State() != state })
}

func (m *model) take(size int) (taken []int) {
	isolated := slices.ContainsFunc(m.all, func(msg *message) bool { return msg.isolated && msg.State() != Removed })
	mustStart := m.Runnable() > 0 || m.IsolationIsDue()
	batch := m.Take(nil, size)
	require.Equal(m.t, mustStart, len(batch) > 0)
	require.LessOrEqual(m.t, len(batch), size)
	for i, msg := range batch {
		taken = append(taken, msg.n)
		require.Equal(m.t, batch[0].Isolation == None, msg.Isolation == None, "an isolated message shares a batch with another kind")
		require.False(m.t, msg.Isolation == Alone && len(batch) > 1, "a message is not alone")
		require.False(m.t, msg.Isolation != None && isolated, "two isolated batches at once")
		if first, ok := m.spoiled[msg.key]; ok {
			require.Less(m.t, msg.n, first, "started behind a message that did not succeed")
		}
		for _, earlier := range m.all[:msg.n] {
			if msg.key != "" && earlier.key == msg.key && earlier.State() < Done {
				require.Contains(m.t, batch[:i], earlier, "overtook an earlier message of its key")
			}
		}
	}
	if len(batch) > 0 {
		m.batches = append(m.batches, batch)
	}
	return taken
}

func (m *model) finish(i int, succeeds func() bool) {
	failed := map[string]bool{}
	for _, msg := range m.batches[i] {
		if msg.passed = !failed[msg.key] && succeeds(); !msg.passed {
			failed[msg.key] = msg.key != ""
			m.spoil(msg)
		}
		m.Finish(&msg.Entry, msg.passed)
	}
	m.batches = slices.Delete(m.batches, i, i+1)
}

func (m *model) sweep() {
	stalled := m.Sweep()
	for key := range m.spoiled {
		if slices.ContainsFunc(m.all, func(msg *message) bool { return msg.key == key && msg.State() != Removed }) {
			require.Contains(m.t, stalled, key)
		} else {
			delete(m.spoiled, key)
		}
	}
}

func (m *model) checkCounts() {
	queued, running, done := m.in(Queued), m.in(Running), m.in(Done)
	runnable, leader := 0, map[string]*message{}
	for _, msg := range append(running, queued...) {
		if leader[msg.key] == nil || msg.key == "" {
			leader[msg.key] = msg
		}
		if first := leader[msg.key]; first.State() == Queued && first.Isolation == None {
			runnable++
		}
	}
	require.Equal(m.t,
		[]int{len(queued) + len(running) + len(done), len(running), len(queued) + len(running), len(done), runnable},
		[]int{m.Held(), m.Running(), m.Unfinished(), m.Done(), m.Runnable()})
}

func TestOrderAndCountsHoldThroughRandomSteps(t *testing.T) {
	for seed := range uint64(100) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			m, random := newModel(t), rand.New(rand.NewPCG(seed, 0))
			key := func() string { return []string{"", "a", "b", "c", "d", "e"}[random.IntN(6)] }
			for range 400 {
				switch step := random.IntN(100); {
				case step < 35:
					m.add(key(), Isolation(max(0, random.IntN(12)-9)))
				case step < 50:
					m.take(1 + random.IntN(5))
				case step < 65 && len(m.batches) > 0:
					m.finish(random.IntN(len(m.batches)), func() bool { return random.IntN(10) > 0 })
				case step < 85:
					for _, msg := range m.in(Done) {
						if random.IntN(3) > 0 {
							m.Remove(&msg.Entry)
						}
					}
				case step < 95:
					m.sweep()
				case step == 95:
					msg := m.message(key(), None)
					m.Skip(&msg.Entry, msg.key)
					m.spoil(msg)
				case step == 96:
					m.Release(func(msg *message) bool { return msg.n%4 == 0 })
				case step == 97 && len(m.all) > 0:
					m.Break(&m.all[random.IntN(len(m.all))].Entry)
				default:
					m.Sideline(step == 98)
				}
				m.checkCounts()
			}

			for round := 0; m.Held() > 0; round++ {
				require.Less(t, round, len(m.all), "messages are stuck")
				for m.take(3); len(m.batches) > 0; {
					m.finish(0, func() bool { return true })
				}
				for _, msg := range m.in(Done) {
					m.Remove(&msg.Entry)
				}
			}
			require.Empty(t, m.Sweep())
			require.Empty(t, m.lanes)
		})
	}
}

func TestABatchTakesWholeRunsOfAKey(t *testing.T) {
	m := newModel(t)
	for _, key := range []string{"a", "b", "a", "", "a"} {
		m.add(key, None)
	}
	require.Equal(t, []int{0, 2}, m.take(2))
	require.Equal(t, []int{1, 3}, m.take(5))
	m.finish(0, func() bool { return true })
	require.Equal(t, []int{4}, m.take(5))
}

func TestABrokenLaneTurnsMessagesAwayUntilItIsSwept(t *testing.T) {
	m := newModel(t)
	first, second := m.add("a", None), m.add("a", None)
	m.take(1)
	m.finish(0, func() bool { return false })
	require.False(t, m.Remove(&first.Entry))
	require.True(t, m.Remove(&second.Entry))
	m.Remove(&m.add("a", None).Entry)
	require.Equal(t, []int{1, 2}, m.released)

	m.sweep()
	m.add("a", None)
	require.Equal(t, []int{3}, m.take(1))
}

func TestASlowLaneLeavesItsRoomToOthers(t *testing.T) {
	m := newModel(t)
	for range 4 {
		m.add("slow", None)
	}
	m.take(1)
	m.Sideline(false)
	available, sidelined := m.Supply()
	require.Equal(t, []int{0, 3}, []int{available, sidelined})
	require.Equal(t, []string{"slow"}, m.Sweep())
	require.Empty(t, m.released)
}
