package main

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/cmd/postern/internal/view"
	"github.com/postern-outbox/postern/internal/pgserver"
	"github.com/postern-outbox/postern/test/testenv"
	"github.com/postern-outbox/postern/test/testqueue"
)

// console runs commands on an outbox of the test's own.
type console struct {
	*testqueue.Outbox
	t *testing.T
}

func newConsole(t *testing.T) console { return console{testqueue.New(t), t} }

func (c console) args(args ...string) []string {
	return append(args, "--database-url", testenv.URL(c.t), "--schema", c.Schema)
}

func (c console) answer(stdin string, args ...string) commandResult {
	c.t.Helper()
	return postern(c.t, stdin, c.args(args...)...)
}

// ok returns the output of a command that must succeed.
func (c console) ok(args ...string) string {
	c.t.Helper()
	got := c.answer("", args...)
	require.Equal(c.t, exitOK, got.code, got.stderr)
	return got.stdout
}

func TestStatusPauseAndResume(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	require.Equal(t, "Every queue is empty.\n", c.ok("status"))
	require.JSONEq(t, `{"queues": [], "truncated": false}`, c.ok("status", "--json"))

	c.Fill("orders", 2, 0)
	c.Fill("orders", 3, time.Hour)
	c.Fill("big", 12_000, 0)
	require.Contains(t, c.ok("pause", "orders"), "paused, with 2 ready")
	table := c.ok("status")
	require.Regexp(t, `(?m)^orders +2 +0 +3 +0 +0 +0 +\d\w+ +yes$`, table)
	require.Regexp(t, `(?m)^big +~1[12]\d\d\d +0 (.|\n)*~ marks an estimate`, table)
	require.Contains(t, c.ok("resume", "orders"), "Resumed")
	require.Contains(t, c.ok("resume", "orders"), "was not paused")

	var status view.Status
	require.NoError(t, json.Unmarshal([]byte(c.ok("status", "--json")), &status))
	require.Equal(t, []string{"ready"}, status.Queues[0].Estimated)
	require.False(t, status.Queues[1].Paused)
	require.Contains(t, postern(t, "", append(c.args("__complete", "pause"), "")...).stdout, "big\norders\n")
}

func TestAFailingMessageShowsAndIsSetAside(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	c.Publish("orders", "", "a", "a")
	c.Postpone("orders", "500: \x1b[2J\nbroken", time.Hour)
	c.Age("orders", 2*time.Hour)
	table := c.ok("status")
	require.Regexp(t, `(?m)^orders +0 +0 +0 +2 +0 +0 +2h0m +no$`, table)
	require.Regexp(t, `failing for 2h0m\. The last error, of message "[^"]+", \w+ ago: 500: \\x1b\[2J\\nbroken\n`, table)
	var status view.Status
	require.NoError(t, json.Unmarshal([]byte(c.ok("status", "--json")), &status))
	require.Equal(t, "500: \x1b[2J\nbroken", status.Queues[0].LastError)
	require.Greater(t, min(status.Queues[0].OldestAgeSeconds, status.Queues[0].FailingSeconds), 7200.0)

	require.Contains(t, c.ok("dead", "add", "orders", "a"), "still has 1 other message with this id")
	require.Equal(t, `Set message "a" of queue "orders" aside as a dead letter.`+"\n", c.ok("dead", "add", "orders", "a"))
	gone := c.answer("", "dead", "add", "orders", "a")
	require.Equal(t, exitFailure, gone.code)
	require.Contains(t, gone.stderr, "no message with this id")
	require.NotContains(t, c.ok("status"), "failing")
}

func TestStatusWatchRefreshesUntilInterrupted(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	ctx, interrupt := context.WithTimeout(t.Context(), testqueue.Patience)
	defer interrupt()
	output, stdout := io.Pipe()
	code := make(chan int, 1)
	go func() {
		code <- run(ctx, c.args("status", "orders", "--watch", "--json", "--interval", "100ms"), nil, stdout, io.Discard)
		stdout.Close()
	}()
	lines, refreshed := bufio.NewScanner(output), false
	require.True(t, lines.Scan())
	require.Contains(t, lines.Text(), `"ready":0`)
	c.Fill("orders", 7, 0)
	for lines.Scan() {
		if strings.Contains(lines.Text(), `"ready":7`) {
			refreshed = true
			interrupt()
		}
	}
	require.True(t, refreshed)
	require.Equal(t, exitOK, <-code)
}

func TestPurgeAsksFirst(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	c.Fill("orders", 3, 0)
	for _, answer := range []string{"", "\n", "no\n", "yesterday\n"} {
		got := c.answer(answer, "purge", "orders")
		assert.Equal(t, exitFailure, got.code)
		assert.Contains(t, got.stderr, "has 3 waiting messages")
	}
	require.Equal(t, "Deleted 3 messages.\n", c.answer("Y\r\n", "purge", "orders").stdout)
	require.Contains(t, c.ok("purge", "orders"), "no waiting messages")
	c.Fill("orders", 1, time.Hour)
	require.Equal(t, "Deleted 1 message.\n", c.ok("purge", "orders", "--yes"))
}

func TestBindListsAndUnbinds(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	require.Regexp(t, `orders +billing +paid\.> +move`, c.ok("bind", "orders", "billing", "--subject", "paid.>", "--move"))
	require.JSONEq(t, `[{"from": "orders", "to": "billing", "subject": "paid.>", "move": true}]`, c.ok("bind", "--json"))
	require.Equal(t, exitFailure, c.answer("", "unbind", "orders", "billing").code)
	c.ok("unbind", "orders", "billing", "--subject", "paid.>", "--move")
	require.Equal(t, "There are no bindings.\n", c.ok("bind"))
}

func TestDeadLettersFromListToPurge(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	c.Publish("orders", "", "a", "b", "c")
	c.Exec(`SELECT @schema@.publish('orders', '\x00ff'::bytea, id => 'binary'), @schema@.publish('orders', '', id => 'empty')`)
	c.Reject("orders", "timeout")

	require.Regexp(t, `(?m)^orders +b +- +\w+ ago +1 +timeout$`, c.ok("dead", "list"))
	some := c.answer("", "dead", "list", "orders", "--limit", "2", "--json")
	require.Equal(t, 2, strings.Count(some.stdout, "\n"))
	require.Contains(t, some.stderr, "more than 2")
	require.Equal(t, "No dead letters match.\n", c.ok("dead", "list", "--older-than", "1.5d"))
	require.Contains(t, c.ok("dead", "show", "a"), "\npayload of a\n")
	require.Contains(t, c.ok("dead", "show", "empty"), "0 bytes")
	require.Contains(t, c.ok("dead", "show", "orders", "binary", "--json"), `"encoding":"base64","payload":"AP8="`)
	require.Equal(t, "\x00\xff", c.ok("dead", "show", "binary", "--payload"))
	require.Equal(t, exitFailure, c.answer("", "dead", "show", "mail", "a").code)
	require.Equal(t, exitFailure, c.answer("", "dead", "redrive", "orders", "typo").code)

	require.Equal(t, "Redrove 2 dead letters.\n", c.ok("dead", "redrive", "orders", "a", "--id", "b"))
	require.Equal(t, []string{"a", "b"}, c.ReceiveIDs("orders"))
	refused := c.answer("n\n", "dead", "purge", "--all")
	require.Equal(t, exitFailure, refused.code)
	require.Contains(t, refused.stderr, "Delete 3 dead letters?")
	require.Equal(t, "Deleted 3 dead letters.\n", c.ok("dead", "purge", "--error", "TIME", "--yes"))
}

// slowAnswer runs meanwhile before it says yes.
type slowAnswer struct{ meanwhile func() }

func (s slowAnswer) Read(p []byte) (int, error) {
	s.meanwhile()
	return copy(p, "y\n"), nil
}

func TestDeadPurgeSparesWhatDiedAfterTheQuestion(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	c.Publish("orders", "", "counted", "unseen")
	c.Reject("orders", "no")
	c.Exec(`UPDATE @schema@.dead_letters SET died_at = 'infinity' WHERE id = 'unseen'`)
	answer := slowAnswer{func() {
		time.Sleep(time.Second) // apart from the question by more than a slow round trip
		c.Exec(`UPDATE @schema@.dead_letters SET died_at = now() WHERE id = 'unseen'`)
	}}
	var stdout strings.Builder
	require.Equal(t, exitOK, run(t.Context(), c.args("dead", "purge", "orders"), answer, &stdout, io.Discard))
	require.Equal(t, "Deleted 1 dead letter.\n", stdout.String())
	require.Contains(t, c.ok("dead", "list"), "unseen")
}

func TestAdministrationRefusesWrongUsage(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	for _, args := range [][]string{
		{"dead"}, {"dead", "redrive"}, {"dead", "purge", "--yes"}, {"dead", "purge", "", "--yes"}, {"dead", "purge", "--error", "", "--yes"},
		{"dead", "purge", "--older-than", "0s", "--yes"}, {"dead", "list", "--older-than", "7"}, {"dead", "list", "--older-than", "1e9d"},
		{"dead", "show"}, {"dead", "add", "orders"}, {"dead", "add", "orders", ""},
		{"pause"}, {"pause", ""}, {"purge", "", "--yes"}, {"status", "--interval", "0s"}, {"doctor", "--max-wait", "0s"},
		{"bind", "a"}, {"bind", "--move"}, {"bind", "a", "a"}, {"bind", "a", "b", "--subject", "x*"},
	} {
		assert.Equal(t, exitUsage, c.answer("", args...).code, args)
	}
}

func TestUsersTextCannotSteerTheTerminal(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	const queue, hostile = "q\u009b2J\u202e", "\x1b[2J\u009b\r\a\u202e"
	c.Exec(`SELECT @schema@.publish($1::text, $2::text, id => $2::text, key => $2::text, subject => $2::text,
		headers => jsonb_build_object($2::text, $2::text))`, queue, hostile)
	c.Reject(queue, hostile)
	for _, args := range [][]string{
		{"pause", queue}, {"status"}, {"status", "--json"}, {"dead", "list"}, {"dead", "list", "--json"}, {"dead", "show", hostile},
		{"dead", "show", hostile, "--json"}, {"doctor"}, {"doctor", "--json"}, {"bind", queue, "other"}, {"unbind", queue, "other"}, {"resume", queue},
	} {
		got := c.answer("", args...)
		assert.Contains(t, got.stdout, `\u009b`, args)
		assert.False(t, strings.ContainsAny(got.stdout+got.stderr, "\x1b\u009b\r\a\u202e"), "%v: %q", args, got.stdout)
	}
}

func TestDoctorExitsOneOnlyForAProblem(t *testing.T) {
	t.Parallel()
	server := testenv.Server(t, pgserver.Config{})
	o := testqueue.On(t, testenv.Connect(t, server.URL()))
	doctor := func(args ...string) commandResult {
		return postern(t, "", append(args, "doctor", "--max-wait", "1ns", "--database-url", server.URL(), "--schema", o.Schema)...)
	}
	require.Equal(t, commandResult{stdout: "Nothing is wrong.\n"}, doctor())
	require.Equal(t, commandResult{stdout: `{"findings":[]}` + "\n"}, doctor("--json=true"))

	require.NoError(t, o.Pause(t.Context(), "mail"))
	warned := doctor()
	require.Equal(t, exitOK, warned.code)
	require.Contains(t, warned.stdout, "WARNING (paused)")

	o.Fill("orders", 1, 0)
	failed := doctor()
	require.Equal(t, exitFailure, failed.code)
	require.Regexp(t, `(?s)^PROBLEM \(unattended\).*Fix: Start its subscriber.*1 problem, 1 warning\.\n$`, failed.stdout)
}
