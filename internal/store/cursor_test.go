package store

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// The model has transactions that get an id, draw seqs and commit, in any
// interleaving with scans. Every scan must start at or before each new row.
func TestCursorNeverPassesALateCommit(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		c := newCursor()
		open := map[int64][]int64{}
		var unseen []int64
		nextXid, nextSeq, xmax, top, exact := int64(3), int64(1), int64(3), int64(-1), 0
		for range 400 {
			xids := slices.Sorted(maps.Keys(open))
			switch step := random.IntN(8); {
			case step == 0 || len(xids) == 0:
				open[nextXid] = nil
				nextXid++
			case step < 4:
				xid := xids[random.IntN(len(xids))]
				open[xid] = append(open[xid], nextSeq)
				nextSeq++
			case step == 4:
				xid := xids[random.IntN(len(xids))]
				unseen, xmax = append(unseen, open[xid]...), max(xmax, xid+1)
				delete(open, xid)
			default:
				start := c.seq // as _scan_start
				if xmax != c.xmax {
					start = min(start, c.xmaxSeq)
				}
				for i, xid := range c.openXids {
					if _, running := open[xid]; !running {
						start = min(start, c.openSeqs[i])
					}
				}
				for _, seq := range unseen {
					require.LessOrEqual(t, start, seq, "seed %d", seed)
					top = max(top, seq)
				}
				if start > 0 && start == c.seq {
					exact++
				}
				unseen, c.seq = nil, top+1
				c.observe(xmax, slices.DeleteFunc(xids, func(xid int64) bool { return xid >= xmax }), top, nextXid)
			}
		}
		require.Positive(t, exact, "seed %d: every scan went back", seed)
	}
}
