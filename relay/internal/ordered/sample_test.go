package ordered_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/ordered"
	"github.com/postern-outbox/postern/relay/internal/sinkenv"
)

// sampled writes 500 messages over some keys to a destination that refuses a
// round with a bad one in it. It counts the sends and each kind of outcome.
func sampled(t *testing.T, sampler *ordered.Sampler, keys int, bad func(int) bool) (sends int, kinds map[string]int) {
	batch := make([]relay.Message, 500)
	for i := range batch {
		batch[i] = relay.Message{ID: strconv.Itoa(i), Key: strconv.Itoa(i % keys)}
	}
	next := map[int]int{}
	outcomes := ordered.Writer[int]{
		Prepare:  func(m *relay.Message) (int, error) { return strconv.Atoi(m.ID) },
		Together: ordered.Always[int],
		Sampler:  sampler,
		Send: func(_ context.Context, round []int) []error {
			if sends++; slices.ContainsFunc(round, bad) {
				return ordered.All(len(round), ordered.Bisect(errors.New("refused")))
			}
			for _, i := range round {
				assert.Equal(t, next[i%keys], i/keys, "the order of a key")
				next[i%keys]++
			}
			return make([]error, len(round))
		},
	}.Write(t.Context(), batch)
	kinds = map[string]int{}
	for _, kind := range sinkenv.Kinds(outcomes) {
		kinds[kind]++
	}
	return sends, kinds
}

func TestRefusingEverythingIsFoundOutCheaply(t *testing.T) {
	sampler, all := new(ordered.Sampler), func(int) bool { return true }
	sends, kinds := sampled(t, sampler, 500, all)
	assert.Equal(t, 17, sends)
	assert.Equal(t, map[string]int{"failed": 16, "unavailable": 484}, kinds)

	sends, kinds = sampled(t, sampler, 3, all)
	assert.Equal(t, 4, sends)
	assert.Equal(t, map[string]int{"failed": 3, "skipped": 497}, kinds)

	// Right after a success, every message gets its own answer.
	sampled(t, sampler, 500, func(int) bool { return false })
	_, kinds = sampled(t, sampler, 500, all)
	assert.Equal(t, map[string]int{"failed": 500}, kinds)
	sends, _ = sampled(t, sampler, 500, all)
	assert.Equal(t, 17, sends)
}

func TestGoodMessagesPassARunOfBadOnes(t *testing.T) {
	_, kinds := sampled(t, new(ordered.Sampler), 500, func(i int) bool { return i < 499 })
	assert.Equal(t, map[string]int{"failed": 499, "stored": 1}, kinds)
	_, kinds = sampled(t, new(ordered.Sampler), 100, func(i int) bool { return i < 40 })
	assert.Equal(t, map[string]int{"failed": 40, "skipped": 160, "stored": 300}, kinds)
}
