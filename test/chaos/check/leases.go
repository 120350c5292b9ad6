package check

import (
	"cmp"
	"fmt"
	"slices"
)

// checkExclusion looks for two calls at once for one key.
//
// A process that was frozen or cut off goes on with its call while another has
// taken over, and nothing can prevent that. Nor can its own clock or context say
// when its lease ended. So only calls whose outcome the database accepted are
// judged: those are known to have run under a live lease from start to end.
func (j *judge) checkExclusion(ids []int) {
	var live []Delivery
	for _, id := range ids {
		for _, d := range j.fates[id].deliveries {
			if d.Accepted {
				live = append(live, d)
			}
		}
	}
	slices.SortFunc(live, func(a, b Delivery) int { return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.Call, b.Call)) })
	var longest Delivery // the one that ends last, so far
	for _, d := range live {
		if d.Call != longest.Call && d.Start < longest.End {
			j.report(Concurrent, d.ID, d.Start, fmt.Sprintf("message %d was still being handled", longest.ID))
		}
		if d.End > longest.End {
			longest = d
		}
	}
}

// checkFence looks for an outcome that the database should have refused: a second
// success, or that of a call during which the message was taken over.
//
// A call that begins just after another may itself be the stale one, delayed on
// its way to the handler. A takeover comes more than half a lease later, because
// a lease is renewed before half of it has passed.
func (j *judge) checkFence(id int) {
	deliveries, successes := j.fates[id].deliveries, 0
	for _, d := range deliveries {
		if !d.Accepted {
			continue
		}
		if successes += count(d.Succeeded); successes > 1 {
			j.report(Unfenced, id, d.At, "it was acknowledged twice")
			return
		}
		tookOver := func(other Delivery) bool { return other.Start > d.Start+Moment(j.Lease/2) && other.Start < d.End }
		if slices.ContainsFunc(deliveries, tookOver) {
			j.report(Unfenced, id, d.At, "its outcome was accepted after another call had taken it over")
			return
		}
	}
}
