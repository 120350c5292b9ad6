package batchmap

import (
	"errors"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

type message struct{ key, text string }

func run(batch []message, handle func([]int) []error) []error {
	return Handle(batch, func(m message) string { return m.key }, func(m message) (int, error) { return strconv.Atoi(m.text) }, handle)
}

func TestAFailureKeepsBackOnlyTheRestOfItsKey(t *testing.T) {
	inner := errors.New("inner")
	outcomes := run([]message{{"a", "1"}, {"a", "x"}, {"", "x"}, {"a", "4"}, {"b", "5"}, {"", "6"}}, func(values []int) []error {
		require.Equal(t, []int{1, 5, 6}, values)
		return []error{nil, inner, nil}
	})
	for i, want := range []error{nil, strconv.ErrSyntax, strconv.ErrSyntax, errBehind, inner, nil} {
		require.ErrorIs(t, outcomes[i], want, i)
	}
}

func TestAWrongNumberOfOutcomesIsNoSuccess(t *testing.T) {
	for _, inner := range [][]error{{}, {nil}, {nil, nil, nil}} {
		for _, err := range run([]message{{"", "1"}, {"", "2"}}, func([]int) []error { return inner }) {
			require.ErrorContains(t, err, "outcomes for 2 messages")
		}
	}
}

func TestAnEmptyBatchIsNotHandled(t *testing.T) {
	require.Error(t, run([]message{{"", "x"}}, nil)[0])
}
