package outbox_test

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/test/testenv"
)

func clientEncoding(name string) func(*pgxpool.Config) {
	return func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["client_encoding"] = name }
}

func TestPublishedTextIsRightInEveryEncoding(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ database, session, text string }{
		{"UTF8", "LATIN1", "Zoë 東京"}, {"UTF8", "SJIS", "Zoë 東京"}, {"LATIN1", "LATIN1", "Zoë"}, {"SQL_ASCII", "SQL_ASCII", "東京\u2028"},
	} {
		t.Run(c.database+" from "+c.session, func(t *testing.T) {
			t.Parallel()
			url := testenv.EncodedDatabase(t, c.database)
			f := fixtureOn(t, testenv.Connect(t, url, clientEncoding("UTF8")), outbox.Config{})
			for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeCacheStatement, pgx.QueryExecModeExec} {
				session := testenv.Connect(t, url, clientEncoding(c.session), func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode })
				// Each field in turn is the only one that is not ASCII.
				for _, m := range []outbox.Message{
					{Queue: c.text, ID: "i", DedupKey: "d"},
					{Queue: "q", ID: c.text, DedupKey: "d"},
					{Queue: "q", ID: "i", Key: c.text, DedupKey: "d"},
					{Queue: "q", ID: "i", Subject: c.text, DedupKey: "d"},
					{Queue: "q", ID: "i", Headers: map[string]string{c.text: c.text}, DedupKey: "d"},
					{Queue: "q", ID: "i", DedupKey: c.text},
				} {
					m.Payload = []byte("東京")
					f.publish(session, m)
					require.Equal(t, []outbox.Message{m}, f.stored())
					require.Equal(t, outbox.Cancelled, f.cancel(session, m.Queue, m.DedupKey))
				}
				if c.database == "LATIN1" {
					_, err := f.Publish(t.Context(), session, outbox.Message{Queue: "q", Key: "東京"})
					require.ErrorContains(t, err, "use a UTF8 database")
				}
			}
		})
	}
}
