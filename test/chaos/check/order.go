package check

import (
	"cmp"
	"fmt"
	"slices"
)

// checkOrder judges one key. A precedes B if it came earlier in the same
// transaction, or was committed before B was published. Then no handling of B may
// come before A is settled. Replays come after that, and so do not count.
func (j *judge) checkOrder(ids []int) {
	// A lost message is counted as that alone. One that is still in the outbox settles last, and must hold its key.
	settled := slices.DeleteFunc(slices.Clone(ids), func(id int) bool { return j.fates[id].settled == never && !j.Messages[id].InOutbox })
	commits := slices.DeleteFunc(slices.Clone(settled), func(id int) bool { return j.Messages[id].Committed == 0 })
	slices.SortFunc(commits, func(a, b int) int { return cmp.Compare(j.Messages[a].Committed, j.Messages[b].Committed) })
	slices.SortStableFunc(settled, func(a, b int) int { return cmp.Compare(j.Messages[a].Published, j.Messages[b].Published) })

	// Of all that precede a message, only the last to settle matters.
	const none = -1
	later := func(a, b int) int {
		if a == none || b != none && j.fates[b].settled > j.fates[a].settled {
			return b
		}
		return a
	}
	lastCommitted, lastInTx := none, map[int64]int{}
	for _, id := range settled {
		m := j.Messages[id]
		for len(commits) > 0 && j.Messages[commits[0]].Committed < m.Published {
			lastCommitted, commits = later(lastCommitted, commits[0]), commits[1:]
		}
		inTx, ok := lastInTx[m.Tx]
		if !ok {
			inTx = none
		}
		lastInTx[m.Tx] = later(inTx, id)
		ahead, deliveries := later(lastCommitted, inTx), j.fates[id].deliveries
		if ahead != none && len(deliveries) > 0 && deliveries[0].At < j.fates[ahead].settled {
			j.report(OutOfOrder, id, deliveries[0].At, fmt.Sprintf("it overtook message %d", ahead))
		}
	}
}
