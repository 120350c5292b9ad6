//go:build compat

package compat

import (
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/natsserver"
)

// samples has each encoding of the record, and what JSON, arrays and headers have to escape.
var samples = []struct{ id, key, subject, headers, payload string }{
	{"json", "k", "orders.paid", `{"Tenant": "acme", "b": "1"}`, `{"total":1.10, "b":"<&>\u00e9", "a":1e3}`},
	{"bare", "", "", `{}`, `7`},
	{"spaced", "k", "", `{}`, " {\"a\":\n1} "},
	{"text", "ключ", "orders.né", `{"Note": "<\"é\\\u2028>"}`, "a \"b\" \\ <c> & \t\x01\x7f \u2028 😀"},
	{`a:b "c" {d,e}\%`, ` NULL `, "", `{"Status": " 200 "}`, ""},
	{"binary", "k", "", `{}`, "\x00\xff\xfe"},
	{"nul", "k", "", `{}`, `{"a":"\u0000"}`},
}

// destination is an empty place for a sink to write to, and the way to read it back.
type destination func(t *testing.T) (url string, read func() contents)

// contents is what a destination holds. A later build may send more headers,
// which a receiver ignores, so they are kept apart from the records.
type contents struct{ records, headers []string }

func (c *contents) add(id, record string, header map[string][]string) {
	c.records = append(c.records, fmt.Sprintf("%q %q", id, record))
	for name, values := range header {
		c.headers = append(c.headers, fmt.Sprintf("%q has %s: %q", id, name, values))
	}
}

func TestSinksWriteTheSameRecords(t *testing.T) {
	sinks := []struct {
		name         string
		open         destination
		dropsRepeats bool
	}{
		{"file", folder, false},
		{"webhook", requests, false},
		{"table", table(""), true},
		{"table by copy", table("&copy=true"), true},
		{"table that merges", table("&mode=merge"), true},
		{"stream", stream, true},
	}
	eachRelease(t, func(t *testing.T, release *build) {
		for _, sink := range sinks {
			t.Run(sink.name, func(t *testing.T) {
				t.Parallel()
				db := release.install(t)
				oldURL, readOld := sink.open(t)
				release.relaySamples(t, db, oldURL)
				released := readOld()
				require.Len(t, released.records, len(samples))

				current.migrate(t, db)
				newURL, readNew := sink.open(t)
				current.relaySamples(t, db, newURL)
				written := readNew()
				assert.ElementsMatch(t, released.records, written.records)
				assert.Subset(t, written.headers, released.headers)

				if sink.dropsRepeats {
					db.exec(t, "SELECT postern.publish('orders', 'no repeat'::text)")
					current.relaySamples(t, db, oldURL)
					stored := readOld().records
					assert.Subset(t, stored, released.records)
					assert.Len(t, stored, len(samples)+1, "the repeats must be dropped, and the new message stored")
				}
			})
		}
	})
}

func (b *build) relaySamples(t *testing.T, db *database, to string) {
	t.Helper()
	for _, m := range samples {
		db.exec(t, "SELECT postern.publish('orders', $1::bytea, id => $2, key => $3, subject => nullif($4, ''), headers => $5)",
			[]byte(m.payload), m.id, m.key, m.subject, m.headers)
	}
	db.exec(t, "UPDATE postern.messages SET created_at = '2026-01-02 03:04:05.67891Z'")
	b.run(t, db.owner, "relay", "--drain", "--from", "orders", "--to", to)
}

func folder(t *testing.T) (string, func() contents) {
	dir := t.TempDir()
	return "file://" + dir, func() (c contents) {
		files := os.DirFS(dir)
		paths, err := fs.Glob(files, "*/*/*.jsonl")
		require.NoError(t, err)
		for _, file := range paths {
			text, err := fs.ReadFile(files, file)
			require.NoError(t, err)
			for _, line := range lines(string(text)) {
				c.add(path.Dir(file), line, nil)
			}
		}
		return c
	}
}

func requests(t *testing.T) (string, func() contents) {
	hook := newWebhook(t, nil)
	return hook.url, func() (c contents) {
		for _, d := range hook.deliveries() {
			c.add(d.id, d.payload, d.header)
		}
		return c
	}
}

func table(parameters string) destination {
	return func(t *testing.T) (string, func() contents) {
		db := newDatabase(t)
		u, err := url.Parse(db.owner)
		require.NoError(t, err)
		u.RawQuery = strings.TrimPrefix(u.RawQuery+"&create=true&table=records"+parameters, "&")
		return u.String(), func() contents {
			// seq is the order of arrival, which only a key fixes.
			columns := column[string](t, db, `
				SELECT string_agg(format('%L, %I', attname || ' ' || format_type(atttypid, atttypmod), attname), ', ' ORDER BY attname)
				FROM pg_attribute WHERE attrelid = 'records'::regclass AND attnum > 0 AND attname <> 'seq'`)
			return contents{records: column[string](t, db, "SELECT ROW("+columns[0]+")::text FROM records")}
		}
	}
}

func stream(t *testing.T) (string, func() contents) {
	server, err := natsserver.Start(natsserver.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	return server.URL() + "/ORDERS?create=true&timeout=30s", func() (c contents) {
		conn, err := nats.Connect(server.URL())
		require.NoError(t, err)
		defer conn.Close()
		js, err := jetstream.New(conn)
		require.NoError(t, err)
		orders, err := js.Stream(t.Context(), "ORDERS")
		require.NoError(t, err)
		for n := range orders.CachedInfo().State.LastSeq {
			m, err := orders.GetMsg(t.Context(), n+1)
			require.NoError(t, err)
			c.add(m.Header.Get(jetstream.MsgIDHeader), m.Subject+" "+string(m.Data), m.Header)
		}
		return c
	}
}
