//go:build linux

package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
)

// schedule deals the faults in rounds. Each round has every kind once, in a seeded
// order: alone in the first round and every third after it, and mixed in the others.
type schedule struct {
	rng   *rand.Rand
	kinds []fault
	round int
	deck  []fault
}

func newSchedule(seed uint64, kinds []fault) *schedule {
	return &schedule{rng: rand.New(rand.NewPCG(seed, 0)), kinds: kinds}
}

// next returns the faults of one episode, no two with one target, and a source for their own choices.
func (s *schedule) next() (faults []fault, rng *rand.Rand) {
	if len(s.deck) == 0 {
		s.round++
		s.deck = slices.Clone(s.kinds)
		s.rng.Shuffle(len(s.deck), func(i, j int) { s.deck[i], s.deck[j] = s.deck[j], s.deck[i] })
	}
	size := 1
	if s.round%3 != 1 {
		size = 2 + s.rng.IntN(2)
	}
	s.deck = slices.DeleteFunc(s.deck, func(f fault) bool {
		fits := len(faults) < size && !slices.ContainsFunc(faults, func(other fault) bool { return other.target&f.target != 0 })
		if fits {
			faults = append(faults, f)
		}
		return fits
	})
	return faults, rand.New(rand.NewPCG(s.rng.Uint64(), 0))
}

// chooseFaults reads a list of names. The empty list means all.
func chooseFaults(list string) (chosen []fault, err error) {
	if list == "" {
		return allFaults, nil
	}
	var names []string
	for _, f := range allFaults {
		names = append(names, f.name)
	}
	for name := range strings.SplitSeq(list, ",") {
		i := slices.Index(names, strings.TrimSpace(name))
		if i < 0 {
			return nil, fmt.Errorf("there is no fault %q; choose from %s", name, strings.Join(names, ", "))
		}
		chosen = append(chosen, allFaults[i])
	}
	return chosen, nil
}
