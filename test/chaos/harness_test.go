//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/Shopify/toxiproxy/v2/stream"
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
			var taken target
			for _, f := range faults {
				names = append(names, f.name)
				require.Zero(t, taken&f.target, "%v share a target", names)
				taken |= f.target
			}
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
		v := check.Verdict{Episode: check.Episode{Faults: []string{"one"}}, Repeated: repeatLimit, Reposted: repostLimit, Resumed: 16 * time.Second}
		change(&v)
		return (&report{Result: check.Result{Verdicts: []check.Verdict{v}}, options: options{lease: 15 * time.Second, grace: time.Second}}).failure()
	}
	assert.NoError(t, judge(func(*check.Verdict) {}))
	assert.ErrorContains(t, judge(func(v *check.Verdict) { v.Repeated++ }), "in flight")
	assert.ErrorContains(t, judge(func(v *check.Verdict) { v.Reposted++ }), "at the webhook")
	assert.ErrorContains(t, judge(func(v *check.Verdict) { v.Resumed++ }), "resumed after")
	for violation := range check.Violations {
		assert.ErrorContains(t, judge(func(v *check.Verdict) { v.Broken[violation]++ }), violation.String())
	}
}

func TestEachLeaseHasItsOwnSectionOfThePage(t *testing.T) {
	const page = "top\n<!-- chaos-lease-2s:begin -->short<!-- chaos-lease-2s:end -->\n<!-- chaos-lease-15s:begin -->%s<!-- chaos-lease-15s:end -->\nend\n"
	path := filepath.Join(t.TempDir(), "page.md")
	require.NoError(t, os.WriteFile(path, fmt.Appendf(nil, page, "old"), 0o600))
	o, err := parseOptions([]string{"-lease", "15s", "-write", path})
	require.NoError(t, err)
	require.NoError(t, replaceSection(o.page, o.section(), "new\n"))
	written, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, fmt.Sprintf(page, "\n\nnew\n\n"), string(written))

	_, err = parseOptions([]string{"-lease", "3s", "-write", path})
	assert.ErrorContains(t, err, "needs <!-- chaos-lease-3s:begin -->", "found before the run")
}

func TestOptions(t *testing.T) {
	o, err := parseOptions([]string{"-duration", "90s", "-seed", "7", "-lease", "15s", "-postern", "it's here", "-keep"})
	require.NoError(t, err)
	assert.Equal(t, `just chaos 1m30s -lease 15s -postern 'it'\''s here' -seed 7`, o.command)
	assert.Equal(t, 20*time.Second, o.resumeLimit())

	for _, args := range [][]string{{"-lease", "1s"}, {"-lease", "1h"}, {"-rate", "0"}, {"-grace", "-1s"}, {"-only", "meteor"}, {"10m"}} {
		_, err := parseOptions(args)
		assert.Error(t, err, args)
	}
}

func TestARunThatCannotStartLeavesItsVerdict(t *testing.T) {
	o, err := parseOptions([]string{"-seed", "9", "-nats-server", "/no/such/server"})
	require.NoError(t, err)
	o.dir = t.TempDir()
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(errors.New("out of time"))
	_, err = run(ctx, o, nil)
	require.Error(t, err)
	verdict, err := os.ReadFile(filepath.Join(o.dir, verdictFile))
	require.NoError(t, err)
	assert.Contains(t, string(verdict), "just chaos 0s -nats-server /no/such/server -seed 9")
	assert.Contains(t, string(verdict), "out of time")
}

func TestTheVerdictHasTheScheduleEvenWithoutCounts(t *testing.T) {
	at := func(second int) check.Moment { return check.At(time.Date(2026, 1, 2, 3, 4, second, 0, time.Local)) }
	r := report{options: options{dir: t.TempDir()}, episodes: []episode{{
		strikes: []struck{{"nats-restart", at(5), at(9)}}, pooled: true, strain: strain{stall: 1500 * time.Millisecond},
	}}}
	require.NoError(t, r.saveVerdict("one\ntwo"))
	verdict, err := os.ReadFile(filepath.Join(r.options.dir, verdictFile))
	require.NoError(t, err)
	assert.Contains(t, string(verdict), "    one\n    two\n")
	assert.Contains(t, string(verdict), "| 1 | `nats-restart` 03:04:05.000000 to 03:04:09.000000 | true | no | no |")
	assert.Contains(t, string(verdict), "longest stall 1.50 s")
}

func TestWebhookFollowsTheScriptsAndRecordsEveryRequest(t *testing.T) {
	var w webhook
	post := func(id string, s script) int {
		request := httptest.NewRequest(http.MethodPost, "/", bytes.NewReader([]byte{s}))
		request.Header = http.Header{"Postern-Id": {id}, "Postern-Origin": {webhookQueue}, "Postern-Key": {"k"}}
		response := httptest.NewRecorder()
		w.ServeHTTP(response, request)
		return response.Code
	}
	assert.Equal(t, []int{400, 403, 404, 500}, []int{post("1", reject), post("2", forbidden), post("3", notFound), post("4", failTwice)})
	start := w.answerAll(http.StatusForbidden)
	assert.False(t, w.refusedAny())
	assert.Equal(t, []int{403, 403}, []int{post("4", failTwice), post("5", succeed)})
	assert.True(t, w.refusedAny())
	end := w.answerAll(0)
	assert.Equal(t, []int{500, 200, 200}, []int{post("4", failTwice), post("4", failTwice), post("5", succeed)})

	requests, _ := w.history()
	require.Len(t, requests, 9)
	for i, d := range requests {
		assert.Equal(t, i == 4 || i == 5, start <= d.At && d.At < end, "request %d", i)
		assert.Equal(t, i >= 7, d.Succeeded, "request %d", i)
	}
	assert.Equal(t, checksum(webhookQueue, "k", []byte{succeed}), requests[8].Sum)
}

func TestANarrowValvePassesEveryByteNoFasterThanItsRate(t *testing.T) {
	var v valve
	v.rate.Store(narrowRate)
	sent, output := randomPayload(rand.New(rand.NewPCG(1, 1)), narrowRate/10), make(chan *stream.StreamChunk, 100)
	began := time.Now()
	v.pass(&stream.StreamChunk{Data: sent}, output)
	assert.GreaterOrEqual(t, time.Since(began), time.Second/10)
	close(output)
	var received []byte
	for piece := range output {
		received = append(received, piece.Data...)
	}
	assert.Equal(t, sent, received)
}
