package demo

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/outbox"
)

func TestLedgerFindsEachFault(t *testing.T) {
	t.Parallel()
	// An arrival is an id, a key and a payload of one letter each.
	for arrivals, want := range map[string][]string{
		"akx bkx":     nil,
		"akx":         {`1 message lost, such as "b"`},
		"bkx akx":     {`1 message out of order, such as "a"`},
		"akx bkx bkx": {`1 message stored twice, such as "b"`},
		"aky bjx":     {`2 messages changed, such as "a"`},
		"akx bkx rkx": {`1 message stored though rolled back, such as "r"`},
		"akx bkx zkx": {`1 message never published, such as "z"`},
	} {
		ledger, message := newLedger(), outbox.Message{Key: "k", Payload: []byte("x")}
		ledger.commit([]outbox.Message{message, message}, []outbox.Receipt{{ID: "a"}, {ID: "b"}})
		ledger.rollBack("r")
		for arrival := range strings.FieldsSeq(arrivals) {
			ledger.arrive(arrival[:1], arrival[1:2], []byte(arrival[2:]))
		}
		require.Equal(t, want, ledger.differences(), arrivals)
	}
}
