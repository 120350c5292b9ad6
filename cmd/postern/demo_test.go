package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/outbox"
)

func TestDemoVerifiesOrders(t *testing.T) {
	t.Parallel()
	got := postern(t, "", "demo", "--messages", "1100")
	require.Equal(t, exitOK, got.code, got)
	for _, want := range []string{"1,100 orders", "100 transactions", "1,100 committed messages", "1,000 keys in order"} {
		require.Contains(t, got.stdout, want)
	}
	require.Empty(t, got.stderr)
}

func TestDemoCarriesAFile(t *testing.T) {
	t.Parallel()
	lines := `{"k":" é\n"}` + "\n" + `{"k":2,"big":"` + strings.Repeat("x", 2<<20) + `"}` + "\n" + `{"k":2}`
	got := postern(t, lines, "demo", "-", "--key-field", "k", "--schema", "Out Box")
	require.Equal(t, exitOK, got.code, got)
	require.Contains(t, got.stdout, "3 committed messages")
	require.Contains(t, got.stdout, "2 keys in order")
}

func TestDemoRefusesWhatItWouldIgnore(t *testing.T) {
	t.Parallel()
	for _, line := range []string{"demo --messages 0", "demo --key-field k", "demo file --messages 5", "demo --database-url x", "dev --database-url x"} {
		require.Equal(t, exitUsage, postern(t, "", strings.Fields(line)...).code, line)
	}
}

func TestDemoLedgerFindsEachFault(t *testing.T) {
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
		ledger, message := newDemoLedger(), outbox.Message{Key: "k", Payload: []byte("x")}
		ledger.commit([]outbox.Message{message, message}, []outbox.Receipt{{ID: "a"}, {ID: "b"}})
		ledger.rollBack("r")
		for arrival := range strings.FieldsSeq(arrivals) {
			ledger.arrive(arrival[:1], arrival[1:2], []byte(arrival[2:]))
		}
		require.Equal(t, want, ledger.differences(), arrivals)
	}
}
