package streamsource

import (
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"
)

// The client's own parser is the oracle.
func FuzzAckSubject(f *testing.F) {
	f.Add("$JS.ACK.ORDERS.relay.1.42.7.1700000000000000000.0")
	f.Add("$JS.ACK.domain.hash.ORDERS.relay.1.42.7.1700000000000000000.0")
	f.Add("$JS.ACK._.hash.ORDERS.relay.1.42.7.1700000000000000000.0.more")
	f.Add("$JS.ACK.a.b.c.1.2.3.4.5")
	f.Add("_INBOX.a.1")
	f.Fuzz(func(t *testing.T, reply string) {
		sequence, stamp, ok := parseAckSubject(reply)
		meta, err := (&nats.Msg{Reply: reply, Sub: &nats.Subscription{}}).Metadata()
		if err != nil {
			require.False(t, ok)
		} else if ok {
			require.Equal(t, meta.Sequence.Stream, sequence)
			require.Equal(t, meta.Timestamp.UnixNano(), stamp)
		}
	})
}

func TestAckSubjectsOfBothVersions(t *testing.T) {
	t.Parallel()
	for _, reply := range []string{"$JS.ACK.S.c.1.42.7.99.0", "$JS.ACK._.hash.S.c.1.42.7.99.0"} {
		sequence, stamp, ok := parseAckSubject(reply)
		require.True(t, ok)
		require.Equal(t, "S:42:99", position("S", sequence, stamp))
	}
}
