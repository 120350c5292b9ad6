package store

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/test/testenv"
)

func TestWhatIsChangedByHandIsStillDelivered(t *testing.T) {
	t.Parallel()
	const second = `SELECT @schema@.publish('q', '', key => 'k', id => 'wanted')`
	// waitingKey leaves a message parked behind one that has met the fate.
	waitingKey := func(f *fixture, fate Fate) {
		seq, token := f.leaseOne(`SELECT @schema@.publish('q', '', key => 'k', id => 'head', dedup_key => 'd')`)
		f.giveBack(token, fate, time.Hour, seq)
		f.exec(second)
		require.Empty(f.t, f.deliver())
	}
	passed := func(f *fixture, sql string) {
		f.exec(sql)
		f.claim(Request{Count: 1})
		f.fill(2500, "") // so that the cursor is stored
		f.deliver()
	}
	for name, change := range map[string]func(*fixture){
		"a cancelled head": func(f *fixture) {
			waitingKey(f, Retry)
			f.exec(`SELECT @schema@.cancel('q', 'd')`)
		},
		"a deleted head": func(f *fixture) {
			waitingKey(f, Retry)
			f.exec(`DELETE FROM @schema@.messages WHERE id = 'head'`)
		},
		"a deleted dead letter": func(f *fixture) {
			waitingKey(f, Hold)
			f.exec(`DELETE FROM @schema@.dead_letters`)
		},
		"a deleted waiting key": func(f *fixture) {
			waitingKey(f, Hold)
			f.exec(`DELETE FROM @schema@.waiting_keys`)
		},
		"a key made due long ago": func(f *fixture) {
			waitingKey(f, Hold)
			f.exec(`UPDATE @schema@.waiting_keys SET due_at = '2000-01-01'`)
		},
		"a deleted lease": func(f *fixture) {
			passed(f, second)
			f.exec(`DELETE FROM @schema@.leases`)
		},
		"a lease made to expire long ago": func(f *fixture) {
			passed(f, second)
			f.exec(`UPDATE @schema@.leases SET expires_at = '2000-01-01'`)
		},
		"a timer taken off": func(f *fixture) {
			passed(f, `SELECT @schema@.publish('q', '', id => 'wanted', delay => '1 day')`)
			f.exec(`UPDATE @schema@.messages SET due_at = NULL`)
		},
		"a row copied back in": func(f *fixture) {
			f.fill(4500, "")
			f.deliver()
			f.exec(`INSERT INTO @schema@.messages (seq, created_at, queue, id, payload) VALUES (1, now(), 'q', 'wanted', '')`)
		},
	} {
		for finder, find := range map[string]func(*fixture){
			"a running subscriber": func(f *fixture) {
				_, err := f.queue.Sweep(t.Context())
				require.NoError(f.t, err)
			},
			"a new one that drains": func(f *fixture) {
				f.restart()
				f.claim(Request{Count: 1, Only: NewMessages})
				left, _, err := f.queue.HasBacklog(t.Context(), time.Minute)
				require.NoError(f.t, err)
				require.True(f.t, left)
				f.exec(`UPDATE @schema@.leases SET expires_at = now()`)
			},
		} {
			t.Run(name+", for "+finder, func(t *testing.T) {
				f := asleep(t, testenv.Pool(t))
				change(f)
				find(f)
				require.Equal(t, []string{"wanted"}, f.deliver())
			})
		}
	}
}

func TestNewMessageDoesNotWaitForTheRetryOfACancelledOne(t *testing.T) {
	t.Parallel()
	f := asleep(t, testenv.Pool(t))
	f.retryOne(`SELECT @schema@.publish('q', '', key => 'k', dedup_key => 'd')`, time.Hour)
	f.exec(`SELECT @schema@.cancel('q', 'd'); SELECT @schema@.publish('q', '', key => 'k', id => 'new')`)
	require.Equal(t, []string{"new"}, f.deliver())
}
