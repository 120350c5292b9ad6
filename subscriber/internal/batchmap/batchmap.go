// Package batchmap converts a batch's messages for an inner handler, when
// converting one of them can fail.
package batchmap

import (
	"errors"
	"fmt"
)

var errBehind = errors.New("an earlier message of its key was not handled")

// Handle calls handle with the messages that convert, and returns an outcome for
// each of batch. The rest of a failed message's key is kept from handle too, or it
// would overtake; the subscriber releases those whatever their outcome.
func Handle[M, T any](batch []M, key func(M) string, convert func(M) (T, error), handle func([]T) []error) []error {
	var (
		outcomes  = make([]error, len(batch))
		converted = make([]T, 0, len(batch))
		positions = make([]int, 0, len(batch))
		broken    = map[string]bool{}
	)
	for i, m := range batch {
		if broken[key(m)] {
			outcomes[i] = errBehind
			continue
		}
		value, err := convert(m)
		if err != nil {
			outcomes[i], broken[key(m)] = err, key(m) != ""
			continue
		}
		converted, positions = append(converted, value), append(positions, i)
	}
	if len(converted) == 0 {
		return outcomes
	}
	inner := handle(converted)
	if inner == nil {
		return outcomes
	}
	for i, position := range positions {
		if len(inner) == len(converted) {
			outcomes[position] = inner[i]
		} else {
			outcomes[position] = fmt.Errorf("the batch handler returned %d outcomes for %d messages; return one each, or nil", len(inner), len(converted))
		}
	}
	return outcomes
}
