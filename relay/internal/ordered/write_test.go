package ordered_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/ordered"
	"github.com/postern-outbox/postern/relay/internal/sinkenv"
)

var errBad = errors.New("bad")

// Random batches must end as they would if written one message at a time, on a
// destination that judges each message and on one that fails whole rounds.
func TestOutcomesMatchOneAtATime(t *testing.T) {
	for seed := range uint64(2000) {
		random, atomic := rand.New(rand.NewPCG(seed, 0)), seed%2 == 0
		batch, want := make([]relay.Message, random.IntN(30)), []string{}
		blocked, wantStored, stored := map[string]bool{}, map[string][]string{}, map[string][]string{}
		for i := range batch {
			m := relay.Message{ID: fmt.Sprint(i), Key: []string{"", "a", "b", "c"}[random.IntN(4)], Subject: "stored"}
			if n := random.IntN(12); n < 2 {
				m.Subject = []string{"rejected", "failed"}[n]
			}
			batch[i], want = m, append(want, m.Subject)
			switch {
			case blocked[m.Key]:
				want[i] = "skipped"
			case m.Subject == "stored":
				wantStored[m.Key] = append(wantStored[m.Key], m.ID)
			default:
				blocked[m.Key] = m.Key != ""
			}
		}
		bad := func(m *relay.Message) bool { return m.Subject == "failed" }
		writer := ordered.Writer[*relay.Message]{MaxRound: random.IntN(8)}
		writer.Prepare = func(m *relay.Message) (*relay.Message, error) {
			if m.Subject == "rejected" {
				return nil, relay.Reject(errBad)
			}
			return m, nil
		}
		writer.Send = func(_ context.Context, round []*relay.Message) []error {
			require.True(t, writer.MaxRound == 0 || len(round) <= writer.MaxRound)
			if atomic && slices.ContainsFunc(round, bad) {
				return ordered.All(len(round), ordered.Bisect(errBad))
			}
			outcomes := make([]error, len(round))
			for i, m := range round {
				if bad(m) {
					outcomes[i] = errBad
				} else {
					stored[m.Key] = append(stored[m.Key], m.ID)
				}
			}
			return outcomes
		}
		if atomic {
			writer.Together = func(_, _ *relay.Message) bool { return random.IntN(4) > 0 }
		}
		require.Equal(t, want, sinkenv.Kinds(writer.Write(t.Context(), batch)), "seed %d", seed)
		require.Equal(t, wantStored, stored, "seed %d", seed)
	}
}

func TestNothingIsSentAfterAnOutage(t *testing.T) {
	rounds := 0
	outcomes := ordered.Writer[int]{
		Prepare: func(*relay.Message) (int, error) { return 0, nil },
		Send: func(context.Context, []int) []error {
			rounds++
			return []error{nil, relay.Unavailable(errBad)}
		},
	}.Write(t.Context(), []relay.Message{{Key: "a"}, {Key: "b"}, {Key: "a"}})
	require.Equal(t, []string{"stored", "unavailable", "unavailable"}, sinkenv.Kinds(outcomes))
	require.Equal(t, 1, rounds)
}
