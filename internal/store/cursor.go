package store

import (
	"fmt"
	"slices"
)

// cursor is how far a subscriber has read: the Go side of the SQL type _cursor.
//
// A transaction draws its seq long before it commits, so rows can appear behind
// the cursor. But it gets its id first, so all its rows lie above the highest seq
// that was visible before that id was handed out. The cursor notes that bound for
// every transaction that has not ended, and a scan goes back exactly as far as
// those that have ended since require.
type cursor struct {
	seq int64

	openXids []int64 // sorted
	openSeqs []int64
	xmax     int64
	xmaxSeq  int64

	// Transactions from nextXid on started after aboveTop-1 was visible.
	nextXid  int64
	aboveTop int64

	timerAt  string
	timerSeq int64
	leasesAt string
	keysAt   string

	// These are empty before the first claim, which then starts from the very beginning.
	readAt, startedAt string
}

func newCursor() cursor {
	c := cursor{xmax: 1}
	c.rewind()
	return c
}

// rewind makes the next scan start from the very beginning.
func (c *cursor) rewind() {
	c.seq, c.timerAt, c.timerSeq, c.leasesAt, c.keysAt = 0, "-infinity", 0, "-infinity", "-infinity"
}

// observe takes in the snapshot of a scan, the highest seq that it saw, and the
// next transaction id at some point after that.
func (c *cursor) observe(xmax int64, running []int64, top, nextXid int64) {
	bounds := make([]int64, len(running))
	for i, xid := range running {
		bounds[i] = c.bound(xid)
	}
	c.xmaxSeq = c.bound(xmax)
	c.xmax, c.openXids, c.openSeqs = xmax, running, bounds
	c.nextXid, c.aboveTop = nextXid, max(c.aboveTop, top+1)
}

// bound is the lowest seq that a transaction which has not ended can have drawn.
func (c *cursor) bound(xid int64) int64 {
	if i, known := slices.BinarySearch(c.openXids, xid); known {
		return c.openSeqs[i]
	}
	if xid >= c.nextXid {
		return c.aboveTop
	}
	return c.xmaxSeq
}

func (c *cursor) param() []byte {
	return fmt.Appendf(nil, `(%d,"%s","%s",%d,%d,%s,%d,%s,%s,%s,%s)`, c.seq, intsParam(c.openXids), intsParam(c.openSeqs),
		c.xmax, c.xmaxSeq, c.timerAt, c.timerSeq, c.leasesAt, c.keysAt, c.readAt, c.startedAt)
}
