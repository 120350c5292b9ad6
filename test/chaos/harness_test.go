//go:build linux

package main

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/test/chaos/check"
)

func TestScheduleIsSeededAndDealsEveryKindAloneThenMixed(t *testing.T) {
	deal := func(seed uint64) (episodes [][]string) {
		s := newSchedule(seed, allFaults)
		for struck := 0; struck < 2*len(allFaults); {
			faults, _ := s.next()
			var names []string
			targets := map[target]bool{}
			for _, f := range faults {
				names, targets[f.target] = append(names, f.name), true
			}
			require.Len(t, targets, len(faults), "%v share a target", names)
			episodes, struck = append(episodes, names), struck+len(faults)
		}
		return episodes
	}
	episodes := deal(1)
	assert.Equal(t, episodes, deal(1))
	assert.NotEqual(t, episodes, deal(2))
	for _, f := range allFaults {
		assert.Contains(t, episodes[:len(allFaults)], []string{f.name})
	}
	assert.Greater(t, len(episodes[len(allFaults)]), 1)

	_, err := chooseFaults("relay-sigkill,meteor")
	assert.ErrorContains(t, err, `no fault "meteor"`)
}

func TestJournalJoinsPiecesAndLeavesOutATornLine(t *testing.T) {
	var output bytes.Buffer
	writeJournal(&output, entry{Handled: &check.Delivery{ID: 7, Call: 1}}, entry{Accepted: []int{0}}, entry{Handled: &check.Delivery{ID: 8, Call: 2}})
	output.Truncate(output.Len() - 1)
	var j journal
	for range 2 {
		page := j.newPage(&process{})
		for _, b := range output.Bytes() {
			_, err := page.Write([]byte{b})
			require.NoError(t, err)
		}
	}
	assert.Equal(t, []check.Delivery{{ID: 7, Call: 1, Accepted: true}, {ID: 7, Call: 1<<32 + 1, Accepted: true}}, j.deliveries())
}

func TestReportFailsJustPastEachLimit(t *testing.T) {
	judge := func(change func(*check.Verdict)) error {
		v := check.Verdict{Episode: check.Episode{Faults: []string{"one"}}, Repeated: repeatLimit, Resumed: lease + time.Second}
		change(&v)
		return (&report{Result: check.Result{Verdicts: []check.Verdict{v}}, options: options{grace: time.Second}}).failure()
	}
	assert.NoError(t, judge(func(*check.Verdict) {}))
	assert.ErrorContains(t, judge(func(v *check.Verdict) { v.Repeated++ }), "in flight")
	assert.ErrorContains(t, judge(func(v *check.Verdict) { v.Resumed++ }), "resumed after")
	for violation := range check.Violations {
		assert.ErrorContains(t, judge(func(v *check.Verdict) { v.Broken[violation]++ }), violation.String())
	}
}

func TestReplaceSectionKeepsTheRestOfThePage(t *testing.T) {
	path := filepath.Join(t.TempDir(), "page.md")
	require.NoError(t, os.WriteFile(path, []byte("top\n"+beginMarker+"\nold\n"+endMarker+"\nend\n"), 0o600))
	require.NoError(t, replaceSection(path, "new\n"))
	page, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, "top\n"+beginMarker+"\nnew\n"+endMarker+"\nend\n", string(page))

	require.NoError(t, os.WriteFile(path, []byte("no markers"), 0o600))
	assert.ErrorContains(t, replaceSection(path, "new\n"), "where the table goes")
}
