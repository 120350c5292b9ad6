package check

import (
	"cmp"
	"slices"
	"sort"
	"time"
)

// timeRecoveries fills in each verdict's Resumed, Slowest and CaughtUp.
func (j *judge) timeRecoveries(keys map[[2]string][]int) {
	// A message is free to go when the one before it in its key has settled.
	free := make([]Moment, len(j.Messages))
	for _, ids := range keys {
		ids = slices.SortedFunc(slices.Values(ids), func(a, b int) int { return cmp.Compare(j.fates[a].settled, j.fates[b].settled) })
		for i := 1; i < len(ids); i++ {
			free[ids[i]] = j.fates[ids[i-1]].settled
		}
	}
	for i, owed := range j.owedAfterEach() {
		v := &j.result.Verdicts[i]
		for _, id := range owed {
			settled := j.fates[id].settled
			if waited := time.Duration(settled - max(v.End, free[id])); waited > v.Resumed {
				v.Resumed, v.Slowest = waited, j.describe(id)
			}
			v.CaughtUp = max(v.CaughtUp, time.Duration(settled-v.End))
		}
	}
}

// owedAfterEach returns, for each episode, the backlog at its end and each queue's
// next message: with no backlog, only that shows that delivery has resumed.
func (j *judge) owedAfterEach() [][]int {
	type place struct {
		episode int
		queue   string
	}
	episodes, owed, next := j.Episodes, make([][]int, len(j.Episodes)), map[place]int{}
	for id := range j.Messages {
		m, settled := &j.Messages[id], j.fates[id].settled
		if settled == never {
			continue
		}
		after := sort.Search(len(episodes), func(i int) bool { return m.Published <= episodes[i].End })
		for i := after; i < len(episodes) && episodes[i].End < settled; i++ {
			// Of a commit that was never confirmed, the time is not known: take the earliest that it can be.
			if max(m.CommitSent, m.Committed) <= episodes[i].End {
				owed[i] = append(owed[i], id)
			}
		}
		if i := after - 1; i >= 0 && m.Committed != 0 && m.Published < episodes[i].Until {
			if first, ok := next[place{i, m.Queue}]; !ok || m.Committed < j.Messages[first].Committed {
				next[place{i, m.Queue}] = id
			}
		}
	}
	for p, id := range next {
		owed[p.episode] = append(owed[p.episode], id)
	}
	return owed
}
