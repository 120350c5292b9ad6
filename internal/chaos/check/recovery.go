package check

import "time"

// timeRecoveries fills in each verdict's Recovery.
func (j *judge) timeRecoveries() {
	for i := range j.result.Verdicts {
		v := &j.result.Verdicts[i]
		recovered := v.End
		// With no backlog, only a new message shows that delivery has resumed.
		next := map[string]int{}
		for id := range j.Messages {
			m, settled := &j.Messages[id], j.fates[id].settled
			switch {
			case settled == never || settled <= v.End:
			case m.Published <= v.End:
				// Of a commit that was never confirmed, the time is not known: take the earliest.
				if m.Committed <= v.End {
					recovered = max(recovered, settled)
				}
			case m.Committed != 0 && m.Published < v.Until:
				if first, ok := next[m.Queue]; !ok || m.Committed < j.Messages[first].Committed {
					next[m.Queue] = id
				}
			}
		}
		for _, id := range next {
			recovered = max(recovered, j.fates[id].settled)
		}
		v.Recovery = time.Duration(recovered - v.End)
	}
}
