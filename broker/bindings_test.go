package broker_test

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/test/testqueue"
)

func TestBindCopiesMovesAndUnbinds(t *testing.T) {
	t.Parallel()
	o, ctx := testqueue.New(t), t.Context()
	publish := func(subject string) {
		o.Exec(`SELECT @schema@.publish('orders', '', id => $1::text, subject => $1::text)`, subject)
	}
	audit := broker.Binding{From: "orders", To: "audit"}
	billing := broker.Binding{From: "orders", To: "billing", Subject: "order.*.paid"}
	require.NoError(t, o.Bind(ctx, billing))
	require.NoError(t, o.Bind(ctx, audit))
	publish("order.eu.paid")
	publish("order.eu.placed")

	billing.Move = true
	require.NoError(t, o.Bind(ctx, billing))
	bindings, err := o.Bindings(ctx)
	require.NoError(t, err)
	require.Equal(t, []broker.Binding{audit, billing}, bindings)
	require.NoError(t, o.Unbind(ctx, audit))
	require.ErrorIs(t, o.Unbind(ctx, audit), broker.ErrNoBinding)
	publish("order.us.paid")

	assert.Equal(t, []string{"order.eu.paid", "order.eu.placed"}, o.ReceiveIDs("orders"))
	assert.Equal(t, []string{"order.eu.paid", "order.eu.placed"}, o.ReceiveIDs("audit"))
	assert.Equal(t, []string{"order.eu.paid", "order.us.paid"}, o.ReceiveIDs("billing"))
}

func TestBindRefusesWhatCannotWork(t *testing.T) {
	t.Parallel()
	o := testqueue.New(t)
	for pattern, want := range map[string]string{
		"a..b": "empty token", ".a": "empty token", "a.": "empty token", "a*": "inside a token", "a.>>": "inside a token",
		">.a": "goes on after", "a b": "space", "a\x00": "control", "\xff": "UTF-8", strings.Repeat("a", 1025): "limit",
	} {
		err := o.Bind(t.Context(), broker.Binding{From: "a", To: "b", Subject: pattern})
		assert.ErrorIs(t, err, outbox.ErrInvalid, pattern)
		assert.ErrorContains(t, err, want, pattern)
	}
	require.ErrorContains(t, o.Bind(t.Context(), broker.Binding{From: "a", To: "a"}), "itself")
}

// matchesByTokens is the documented rule, written without regular expressions.
func matchesByTokens(pattern, subject string) bool {
	if pattern == "" {
		return true
	}
	want, wantRest, wantMore := strings.Cut(pattern, ".")
	got, gotRest, gotMore := strings.Cut(subject, ".")
	switch {
	case want == ">":
		return subject != ""
	case got == "" || want != "*" && want != got || wantMore != gotMore:
		return false
	}
	return !wantMore || matchesByTokens(wantRest, gotRest)
}

func FuzzSubjectPattern(f *testing.F) {
	for _, seed := range [][2]string{
		{"", "a"}, {">", "a.b"}, {"*", "a.b"}, {"a.*", "a.b"}, {"a.*", "a."}, {"a.>", "a"}, {"a.>", "a.b.c"}, {"a.b", "aXb"},
		{"a.b", "a.b\n"}, {"a.b", "A.B"}, {"*.b", "x\ny.b"}, {"a+", "aa"}, {"(a|b)", "a"}, {"[a-z]", "q"}, {`\d`, "1"}, {`a\.*`, `a\.b`},
		{"a{2}", "aa"}, {"^a$", "a"}, {"(?i)a", "A"}, {"é.*", "é.ü"}, {"a?", "a"}, {"***=a", "a"}, {"a..b", "a..b"}, {`\&`, `\&`},
		{strings.Repeat("*.", 511) + ">", strings.Repeat("a.", 511) + "b"},
	} {
		f.Add(seed[0], seed[1])
	}
	shared := testqueue.New(f)
	f.Fuzz(func(t *testing.T, pattern, subject string) {
		o, binding := testqueue.Open(t, shared.Pool, shared.Schema), broker.Binding{From: "source", To: "target", Subject: pattern}
		if err := o.Bind(t.Context(), binding); err != nil {
			require.ErrorIs(t, err, outbox.ErrInvalid)
			return
		}
		defer func() { require.NoError(t, o.Unbind(t.Context(), binding)) }()
		// The second subject always matches, which a random one seldom does.
		for _, subject := range []string{subject, strings.NewReplacer("*", "x", ">", "y.z").Replace(pattern)} {
			if subject == "" || len(subject) > 1024 || !utf8.ValidString(subject) || strings.Contains(subject, "\x00") {
				continue
			}
			o.Exec(`SELECT @schema@.publish('source', '', subject => $1::text)`, subject)
			copies, err := o.Purge(t.Context(), "target")
			require.NoError(t, err)
			require.Equal(t, matchesByTokens(pattern, subject), copies == 1, "pattern %q, subject %q", pattern, subject)
		}
	})
}
