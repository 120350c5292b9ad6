package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/test/testenv"
)

// publishTarget is a migrated schema, and the arguments that publish into it.
type publishTarget struct {
	pool   *pgxpool.Pool
	schema string
	args   func(more ...string) []string
}

func newPublishTarget(t *testing.T) publishTarget {
	pool := testenv.Pool(t)
	schema := testenv.Schema(t, pool)
	return publishTarget{pool: pool, schema: schema, args: func(more ...string) []string {
		return append([]string{"publish", "--database-url", testenv.URL(t), "--schema", schema}, more...)
	}}
}

func (p publishTarget) stored(t *testing.T) []string {
	rows, _ := p.pool.Query(t.Context(), "SELECT concat_ws('|', queue, subject, key, convert_from(payload, 'UTF8')) FROM "+p.schema+".messages ORDER BY seq")
	stored, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(t, err)
	return stored
}

func TestPublishFileAndStdin(t *testing.T) {
	t.Parallel()
	target := newPublishTarget(t)
	path := filepath.Join(t.TempDir(), "orders.jsonl")
	require.NoError(t, os.WriteFile(path, []byte("\ufeff{\"c\": \"é\"}\r\n\r\n{\"c\":12345678901234567890,  \"x\":\"\\u0000\"}"), 0o600))

	require.Equal(t, commandResult{stdout: "Published 2 messages to \"orders\".\n"},
		postern(t, "", target.args("orders", path, "--key-field", "c", "--subject", "orders.new")...))
	require.Equal(t, commandResult{stdout: "Published 1 message to \"audit\".\n"}, postern(t, "[1]\n", target.args("audit", "-")...))
	require.Equal(t, commandResult{stdout: "Published 0 messages to \"audit\".\n"}, postern(t, "", target.args("audit")...))
	require.Equal(t, []string{
		`orders|orders.new|é|{"c": "é"}`,
		`orders|orders.new|12345678901234567890|{"c":12345678901234567890,  "x":"\u0000"}`,
		`audit|[1]`,
	}, target.stored(t))
}

func TestPublishIsAllOrNothing(t *testing.T) {
	t.Parallel()
	target := newPublishTarget(t)
	good := "\n" + strings.Repeat("{\"k\":1}\n", 2*publishBatchLines+5)
	for _, bad := range []string{`{"k":`, `{"other":1}`, `{"k":"\u0000"}`, `{"k":"` + strings.Repeat("x", 2000) + `"}`} {
		got := postern(t, good+bad+"\n{\"k\":1}\n", target.args("orders", "--key-field", "k")...)
		require.Equal(t, exitFailure, got.code)
		require.Contains(t, got.stderr, fmt.Sprintf("nothing was published: line %d", 2*publishBatchLines+7))
		require.Empty(t, target.stored(t))
	}
}

func TestPublishInterruptedWhileStdinIsSilent(t *testing.T) {
	t.Parallel()
	target := newPublishTarget(t)
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	stdin, feed := io.Pipe()
	defer feed.Close()
	var stderr strings.Builder
	code := make(chan int)
	go func() { code <- run(ctx, target.args("orders"), stdin, io.Discard, &stderr) }()
	_, err := io.WriteString(feed, strings.Repeat("{}\n", publishBatchLines))
	require.NoError(t, err)
	require.Eventually(t, func() (inserted bool) {
		err := target.pool.QueryRow(ctx, "SELECT is_called FROM "+target.schema+".message_order").Scan(&inserted)
		return err == nil && inserted
	}, time.Minute, 10*time.Millisecond)

	interrupt()
	require.Equal(t, exitFailure, <-code)
	require.Contains(t, stderr.String(), "nothing was published")
	require.Empty(t, target.stored(t))
}

func TestPublishNamesWhatIsMissing(t *testing.T) {
	t.Parallel()
	target := newPublishTarget(t)
	require.Equal(t, exitUsage, postern(t, "", target.args()...).code)
	require.Contains(t, postern(t, "", target.args("orders", "no-such.jsonl")...).stderr, "no-such.jsonl")
	require.Contains(t, postern(t, "{}", target.args("orders", "--schema", testenv.Name())...).stderr, "run postern migrate up")
}

func TestProgressBarFollowsTheFile(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "input")
	require.NoError(t, os.WriteFile(path, make([]byte, 200), 0o600))
	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	var terminal strings.Builder
	bar := newProgressBar(&terminal, file)
	_, err = io.ReadFull(bar, make([]byte, 100))
	require.NoError(t, err)
	bar.add(1234567)
	require.Equal(t, "\r[===============               ]  50%  1,234,567 messages", terminal.String())
}
