package check

import (
	"cmp"
	"slices"
	"time"
)

// timeRecoveries fills in each verdict's Resumed and CaughtUp.
func (j *judge) timeRecoveries(keys map[[2]string][]int) {
	// A message's turn comes when the one before it in its key has settled.
	turn := make([]Moment, len(j.Messages))
	for _, ids := range keys {
		ids = slices.SortedFunc(slices.Values(ids), func(a, b int) int { return cmp.Compare(j.fates[a].settled, j.fates[b].settled) })
		for i := 1; i < len(ids); i++ {
			turn[ids[i]] = j.fates[ids[i-1]].settled
		}
	}
	for i := range j.result.Verdicts {
		v := &j.result.Verdicts[i]
		for _, id := range j.owedAfter(v.Episode) {
			settled := j.fates[id].settled
			v.Resumed = max(v.Resumed, time.Duration(settled-max(v.End, turn[id])))
			v.CaughtUp = max(v.CaughtUp, time.Duration(settled-v.End))
		}
	}
}

// owedAfter returns the backlog at an episode's end, and each queue's next
// message: with no backlog, only that shows that delivery has resumed.
func (j *judge) owedAfter(e Episode) (ids []int) {
	next := map[string]int{}
	for id := range j.Messages {
		m, settled := &j.Messages[id], j.fates[id].settled
		switch {
		case settled == never || settled <= e.End:
		case m.Published <= e.End:
			// Of a commit that was never confirmed, the time is not known: take the earliest.
			if m.Committed <= e.End {
				ids = append(ids, id)
			}
		case m.Committed != 0 && m.Published < e.Until:
			if first, ok := next[m.Queue]; !ok || m.Committed < j.Messages[first].Committed {
				next[m.Queue] = id
			}
		}
	}
	for _, id := range next {
		ids = append(ids, id)
	}
	return ids
}
