//go:build compat

package compat

import (
	"context"
	"fmt"
	"hash/crc32"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/test/testenv"
)

// fleet is the publishers and relays of the queue "orders", and their destination.
type fleet struct {
	db   *database
	hook *webhook
	// publishers holds, by name, what stops each and returns the ids that it committed.
	publishers map[string]func() []string
	relays     map[string]*process
	refusals   int
}

func TestRollingUpgrade(t *testing.T) {
	eachRelease(t, func(t *testing.T, release *build) {
		eachPolicy(t, release, func(t *testing.T, db *database) {
			f := newFleet(t, db)
			early := db.grant(t, release)
			f.join(t, "old-early", release, early)
			f.awaitProgress(t)

			current.migrate(t, db)
			f.awaitProgress(t)

			// A released program starts on the new schema too, and its migration does nothing.
			release.migrate(t, db)
			late := db.grant(t, release)
			f.join(t, "old-late", release, late)
			f.join(t, "new-early", current, early)
			f.join(t, "new-late", current, late)
			f.awaitProgress(t)

			f.stopRelay(t, "old-early")
			f.stopRelay(t, "old-late")
			f.awaitProgress(t)

			f.finish(t)
			current.schemaVersion(t, db)
		})
	})
}

// newFleet has a destination that fails one message in 25 once, and refuses some for good.
func newFleet(t *testing.T, db *database) *fleet {
	failed := map[string]bool{}
	hook := newWebhook(t, func(d delivery) int {
		switch {
		case d.payload == "refuse":
			return http.StatusUnprocessableEntity
		case crc32.ChecksumIEEE([]byte(d.id))%25 == 0 && !failed[d.id]:
			failed[d.id] = true
			return http.StatusInternalServerError
		}
		return http.StatusOK
	})
	return &fleet{db: db, hook: hook, publishers: map[string]func() []string{}, relays: map[string]*process{}}
}

// join starts a relay, a Go publisher and a SQL publisher.
func (f *fleet) join(t *testing.T, name string, b *build, as roles) {
	// Small leases and a short poll give every relay a share of a light load.
	f.relays[name] = b.start(t, as.subscriber, "relay", "--from", "orders", "--to", f.hook.url+"/"+name,
		"--retry-first", "20ms", "--retry-limit", "100ms", "--lease-size", "10", "--poll-interval", "100ms")
	client := start(t, nil, b.client, "publish", as.publisher, name+"-go")
	f.publishers[name+"-go"] = func() []string { return lines(client.stop(t)) }
	t.Cleanup(func() {
		if client.ended() {
			assert.NoError(t, client.err, "%s\n%s", client.cmd, &client.stderr)
		}
	})
	f.publishers[name+"-sql"] = publishSQL(t, as.publisher, name+"-sql")
}

// publishSQL keeps its prepared statements across the migration, as an application's driver does.
func publishSQL(t *testing.T, databaseURL, name string) (stop func() (committed []string)) {
	pool := testenv.Connect(t, databaseURL)
	var (
		ids      []string
		stopping atomic.Bool
		running  sync.WaitGroup
	)
	running.Go(func() {
		for n := 0; !stopping.Load(); n++ {
			key := fmt.Sprintf("%s.%d", name, n%2)
			id := fmt.Sprintf("%s/%d", key, n/2+1)
			kind := []string{"text", "bytea", "json", "jsonb"}[n%4]
			_, err := pool.Exec(context.Background(), "SELECT postern.publish('orders', '7'::"+kind+", key => $1, id => $2)", key, id)
			if !assert.NoError(t, err, name) {
				return
			}
			ids = append(ids, id)
			time.Sleep(50 * time.Millisecond) // sets the rate
		}
	})
	stop = func() []string {
		stopping.Store(true)
		running.Wait()
		return ids
	}
	t.Cleanup(func() { stop() })
	return stop
}

// awaitProgress waits for a new dead letter, and for more messages from every publisher and through every relay.
func (f *fleet) awaitProgress(t *testing.T) {
	t.Helper()
	const enough = 20
	from := len(f.hook.deliveries())
	f.db.exec(t, "SELECT postern.publish('orders', 'refuse'::text)")
	f.refusals++
	await(t, "every publisher and relay has made progress", func() bool {
		seen := map[string]int{}
		for _, d := range f.hook.deliveries()[from:] {
			publisher, _, _ := strings.Cut(d.id, ".")
			seen[publisher]++
			seen[strings.TrimPrefix(d.path, "/")]++
		}
		done := f.db.count(t, "postern.dead_letters") >= f.refusals
		for name, relay := range f.relays {
			require.False(t, relay.ended(), "the relay %s ended:\n%s", name, &relay.stderr)
			requireNoSQLError(t, name, relay)
			done = done && seen[name] >= enough
		}
		for name := range f.publishers {
			done = done && seen[name] >= enough
		}
		if t.Failed() {
			t.FailNow()
		}
		return done
	})
}

// requireNoSQLError catches what a relay survives by trying again, or by leaving the work to the others.
func requireNoSQLError(t *testing.T, name string, relay *process) {
	t.Helper()
	for _, line := range lines(relay.stderr.String()) {
		// 57014 is a statement that was cancelled, as at a shutdown.
		if strings.Contains(line, "SQLSTATE") && !strings.Contains(line, "SQLSTATE 57014") {
			t.Fatalf("the relay %s met an error: %s", name, line)
		}
	}
}

func (f *fleet) stopRelay(t *testing.T, name string) {
	t.Helper()
	f.relays[name].stop(t)
	requireNoSQLError(t, name, f.relays[name])
	delete(f.relays, name)
}

// finish requires that exactly the committed messages arrived, in order.
func (f *fleet) finish(t *testing.T) {
	t.Helper()
	committed, arrived := facts{}, facts{}
	for _, stop := range f.publishers {
		committed.add(stop()...)
	}
	await(t, "the queue is empty", func() bool { return f.db.count(t, "postern.messages") == 0 })
	for name := range f.relays {
		f.stopRelay(t, name)
	}
	deliveries := f.hook.deliveries()
	for _, d := range deliveries {
		arrived.add(d.id)
	}
	for id := range committed {
		assert.True(t, arrived[id], "%s is lost", id)
	}
	assert.Equal(t, len(committed), len(arrived), "as many messages must arrive as were committed")
	checkOrder(t, deliveries)
	assert.Equal(t, f.refusals, f.db.count(t, "postern.dead_letters"))
	t.Logf("%d messages, %d repeats", len(committed), len(deliveries)-len(arrived))
}
