//go:build compat

package compat

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber/inbox"
)

// counts is a line of postern status.
type counts struct {
	Queue                                             string
	Paused                                            bool
	Ready, Leased, Scheduled, Retrying, Blocked, Dead int
}

// filled is what fill leaves.
var filled = []counts{
	{Queue: "bound", Ready: 4},
	{Queue: "copied", Ready: 4},
	{Queue: "dead", Dead: 4},
	{Queue: "held", Blocked: 2, Dead: 2},
	{Queue: "leased", Leased: 4},
	{Queue: "moved", Ready: 1},
	{Queue: "paused", Paused: true, Ready: 4},
	{Queue: "retrying", Retrying: 2, Blocked: 2},
	{Queue: "scheduled", Ready: 3, Scheduled: 1},
	{Queue: "sealed", Ready: 4},
	{Queue: "snoozed", Scheduled: 1, Blocked: 3},
	{Queue: "waiting", Ready: 4},
}

func (b *build) status(t *testing.T, databaseURL string) []counts {
	t.Helper()
	var status struct{ Queues []counts }
	require.NoError(t, json.Unmarshal([]byte(b.run(t, databaseURL, "status", "--json")), &status))
	return status.Queues
}

func TestStoredDataSurvives(t *testing.T) {
	eachRelease(t, func(t *testing.T, release *build) {
		for name, flags := range map[string][]string{"logged": nil, "unlogged": {"--unlogged"}} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				db := release.install(t, flags...)
				release.fill(t, db.asOwner())
				require.Equal(t, filled, release.status(t, db.owner))
				dump := db.dumper(t)
				before := dump()

				current.migrate(t, db)
				current.schemaVersion(t, db)
				requireKept(t, before, dump())
				require.Len(t, dump(), len(before), "the migration added rows")
				require.Equal(t, filled, current.status(t, db.owner))

				in, err := inbox.New(inbox.Config{})
				require.NoError(t, err)
				tx, err := db.pool.Begin(t.Context())
				require.NoError(t, err)
				defer tx.Rollback(t.Context())
				seen, err := in.Record(t.Context(), tx, "billing", "a/1")
				require.NoError(t, err)
				assert.True(t, seen, "the inbox forgot a message")

				publisher, err := outbox.New(outbox.Config{})
				require.NoError(t, err)
				receipts, err := publisher.Publish(t.Context(), tx,
					outbox.Message{Queue: "scheduled", DedupKey: "timer"}, outbox.Message{Queue: "bound", Subject: "bound.placed", ID: "new"})
				require.NoError(t, err)
				assert.True(t, receipts[0].Duplicate, "a stored deduplication key does not hold")
				var queues []string
				require.NoError(t, tx.QueryRow(t.Context(), "SELECT array_agg(queue ORDER BY queue) FROM postern.messages WHERE id = 'new'").Scan(&queues))
				assert.Equal(t, []string{"bound", "copied"}, queues, "a stored binding does not hold")
				require.NoError(t, tx.Rollback(t.Context()))

				current.deliverAll(t, db, db.asOwner())
			})
		}
	})
}

// dumper returns a function that reads the tables and columns that exist at this moment.
func (db *database) dumper(t *testing.T) func() facts {
	queries := column[string](t, db, `
		SELECT format('SELECT %L || to_jsonb(r)::text FROM (SELECT %s FROM postern.%I) r', relname || ' holds ', string_agg(quote_ident(attname), ', '), relname)
		FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
		WHERE relnamespace = 'postern'::regnamespace AND relkind = 'r' AND attnum > 0 AND NOT attisdropped
		  AND relname NOT IN ('postern_migrations', 'schema_compatibility')
		GROUP BY relname`)
	tables := column[string](t, db, `SELECT relname::text FROM pg_class WHERE relnamespace = 'postern'::regnamespace AND relkind = 'r'`)
	return func() facts {
		rows := facts{}
		for _, query := range queries {
			found := column[string](t, db, query)
			require.NotEmpty(t, found, "no row to compare: %s", query)
			rows.add(found...)
		}
		return rows.add(column[string](t, db, `
			SELECT format('%s has the persistence %s', relname, relpersistence) FROM pg_class
			WHERE relnamespace = 'postern'::regnamespace AND relname = ANY ($1)`, tables)...)
	}
}

// deliverAll relays what fill left, and requires each message once, intact and in order.
func (b *build) deliverAll(t *testing.T, db *database, as roles) {
	t.Helper()
	// An hour passes.
	db.exec(t, `
		UPDATE postern.messages SET due_at = due_at - interval '1 hour' WHERE due_at > now();
		UPDATE postern.waiting_keys SET due_at = due_at - interval '1 hour' WHERE due_at > now();
		UPDATE postern.leases SET expires_at = expires_at - interval '1 hour'`)
	b.run(t, as.operator, "resume", "paused")
	b.run(t, as.operator, "dead", "redrive", "--all")

	hook := newWebhook(t, nil)
	config := fmt.Sprintf("decrypt_keys_file: %s\nroutes:\n", keysFile(t))
	var want, got []string
	for _, queue := range filled {
		config += fmt.Sprintf("- {from: %s, to: %q}\n", queue.Queue, hook.url)
		subject := strings.Replace(queue.Queue, "copied", "bound", 1) + ".placed"
		for _, id := range []string{"a/1", "a/2", "a/3", "/1"} {
			if queue.Queue != "moved" {
				want = append(want, fmt.Sprintf("%s %s %s acme payload of %[2]s", queue.Queue, id, subject))
			}
		}
	}
	b.run(t, as.subscriber, "relay", "--drain", "--config", writeFile(t, config))

	var moved []string
	numbered := slices.DeleteFunc(hook.deliveries(), func(d delivery) bool {
		if d.queue == "moved" {
			moved = append(moved, d.header.Get("Postern-Key")+" "+d.payload)
		}
		return d.queue == "moved"
	})
	assert.Equal(t, []string{`a {"customer": "a"}`}, moved)
	for _, d := range numbered {
		got = append(got, strings.Join([]string{d.queue, d.id, d.header.Get("Postern-Subject"), d.header.Get("Tenant"), d.payload}, " "))
	}
	assert.ElementsMatch(t, want, got)
	checkOrder(t, numbered)
	assert.Empty(t, b.status(t, as.subscriber))
}
