package outbox

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"strings"
	"time"
)

const uuidLen = 36

// newIDs returns n version 7 UUIDs, end to end, for one read of the clock and of
// the random source. They start with the time, which keeps a destination's index
// on them compact.
func newIDs(n int) string {
	const randomLen = 10
	random := make([]byte, randomLen*n)
	_, _ = rand.Read(random) // documented never to fail

	var id [16]byte
	binary.BigEndian.PutUint64(id[:], uint64(time.Now().UnixMilli())<<16)
	text := [uuidLen]byte{8: '-', 13: '-', 18: '-', 23: '-'}
	hex.Encode(text[:8], id[:4])
	hex.Encode(text[9:13], id[4:6])

	var ids strings.Builder
	ids.Grow(uuidLen * n)
	for i := range n {
		copy(id[6:], random[randomLen*i:])
		id[6] = id[6]&0x0f | 0x70
		id[8] = id[8]&0x3f | 0x80
		hex.Encode(text[14:18], id[6:8])
		hex.Encode(text[19:23], id[8:10])
		hex.Encode(text[24:], id[10:])
		ids.Write(text[:])
	}
	return ids.String()
}
