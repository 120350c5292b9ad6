package store

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/test/testenv"
)

const (
	publishPlain = `SELECT @schema@.publish('q', 'x')`
	publishKeyed = `SELECT @schema@.publish('q', 'x', key => 'k')`
)

// asleep returns a fixture whose cursor is current, as after a claim that found nothing.
func asleep(t *testing.T, pool *pgxpool.Pool) *fixture {
	f := newFixture(t, pool)
	f.claim(Request{Count: 1})
	return f
}

func (p *fixture) wake(ended ...int64) Claimed {
	p.t.Helper()
	return p.claim(Request{Count: 10, Woken: true, Ended: ended})
}

// leaseOne publishes a message and leases it, which moves the cursor past it.
func (p *fixture) leaseOne(publish string) (seq, token int64) {
	p.t.Helper()
	p.exec(publish)
	rows := p.claim(Request{Count: 1}).Rows
	require.Len(p.t, rows, 1)
	p.forgetOpenTransactions()
	return rows[0].Seq, p.token
}

// retryOne leaves a failed message behind the cursor, and no lease.
func (p *fixture) retryOne(publish string, delay time.Duration) {
	p.t.Helper()
	seq, token := p.leaseOne(publish)
	_, err := p.queue.Return(p.t.Context(), []Return{
		{Token: token, Seqs: []int64{seq}, Fates: []Fate{Retry}, Delays: []time.Duration{delay}, Errors: []string{"e"}},
	})
	require.NoError(p.t, err)
	p.exec(`DELETE FROM @schema@.leases`)
}

// othersLease leases whatever is there as another subscriber would, leaving the cursor alone.
func (p *fixture) othersLease() {
	p.exec(`SELECT @schema@._lease_batch('q', NULL, -1, 3600000000, 10, 1000, 10, '{}', '{}', '{}', '')`)
}

func TestSingleClaimLeasesAsAFullOneDoes(t *testing.T) {
	f := asleep(t, testenv.Pool(t))
	f.retryOne(publishPlain, DueHorizon)
	f.exec(`SELECT @schema@.publish('q', 'x', id => 'a', key => 'k', subject => 's', headers => '{"h": "v"}')`)
	claimed := f.wake()
	token := f.token
	require.True(t, claimed.Single)
	require.False(t, claimed.More)
	require.WithinDuration(t, time.Now().Add(DueHorizon), claimed.NextDue, DueHorizon/2)
	row := claimed.Rows[0]
	require.Equal(t, Row{
		Seq: 2, CreatedAt: row.CreatedAt, ID: "a", Key: "k", Subject: "s", Headers: map[string]string{"h": "v"}, Payload: []byte("x"),
	}, row)

	f.exec(publishKeyed)
	require.Empty(t, f.claim(Request{Count: 10}).Rows, "the lease holds the message and its key")
	deleted, err := f.queue.Ack(t.Context(), []int64{row.Seq}, []int64{token}, true)
	require.NoError(t, err)
	require.Equal(t, []int64{row.Seq}, deleted)
	require.True(t, f.wake(token).Single, "an ended lease holds no key")
}

func TestSingleClaimLeavesAllElseToAFullOne(t *testing.T) {
	for name, c := range map[string]struct {
		arrange func(*fixture)
		leased  int
	}{
		"nothing":            {func(*fixture) {}, 0},
		"two messages":       {func(f *fixture) { f.exec(publishPlain); f.exec(publishPlain) }, 2},
		"a timer":            {func(f *fixture) { f.exec(`SELECT @schema@.publish('q', '', delay => '1 hour')`) }, 0},
		"a cancellable one":  {func(f *fixture) { f.exec(`SELECT @schema@.publish('q', '', dedup_key => 'd')`) }, 1},
		"a large one":        {func(f *fixture) { f.exec(`SELECT @schema@.publish('q', repeat('x', 5000))`) }, 1},
		"a paused queue":     {func(f *fixture) { f.exec(`INSERT INTO @schema@.paused_queues VALUES ('q')`); f.exec(publishPlain) }, 0},
		"a leased message":   {func(f *fixture) { f.exec(publishPlain); f.othersLease() }, 0},
		"a leased key":       {func(f *fixture) { f.leaseOne(publishKeyed); f.exec(publishKeyed) }, 0},
		"a waiting key":      {func(f *fixture) { f.retryOne(publishKeyed, time.Hour); f.exec(publishKeyed) }, 0},
		"a due retry":        {func(f *fixture) { f.retryOne(publishPlain, 0); f.exec(publishPlain) }, 2},
		"a due key":          {func(f *fixture) { f.retryOne(publishKeyed, 0); f.exec(publishPlain) }, 2},
		"an outdated cursor": {func(f *fixture) { f.setCursor("epoch", "0"); f.exec(publishPlain) }, 1},
		"an expired lease": {func(f *fixture) {
			f.leaseOne(publishPlain)
			f.exec(`UPDATE @schema@.leases SET expires_at = now()`)
			f.exec(publishPlain)
		}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			f := asleep(t, testenv.Pool(t))
			c.arrange(f)
			claimed := f.wake()
			require.False(t, claimed.Single)
			require.Len(t, claimed.Rows, c.leased)
		})
	}
	t.Run("asynchronous commits", func(t *testing.T) {
		f := asleep(t, testenv.Connect(t, testenv.URL(t), func(cfg *pgxpool.Config) { cfg.ConnConfig.RuntimeParams["synchronous_commit"] = "off" }))
		f.exec(publishPlain)
		require.False(t, f.wake().Single)
	})
}

func TestSingleClaimsAskForAFullOneNowAndThen(t *testing.T) {
	f := asleep(t, testenv.Pool(t))
	f.exec(publishPlain)
	require.True(t, f.wake(make([]int64, singleRun)...).More, "ended leases pile up")

	f = asleep(t, testenv.Pool(t))
	f.exec(`SELECT setval((quote_ident(@name@) || '.message_order')::regclass, 1000000)`)
	f.exec(publishPlain)
	claimed := f.wake()
	require.True(t, claimed.Single && claimed.More, "the cursor lags far behind")
}

func TestSingleClaimsBackOffWhileTheyMiss(t *testing.T) {
	var odds singleOdds
	var tried []int
	for wakeUp := range 100 {
		if odds.worthTrying() {
			tried = append(tried, wakeUp)
			odds.record(wakeUp >= 90)
		}
	}
	require.Equal(t, []int{0, 1, 3, 7, 15, 31, 63, 95, 96, 97, 98, 99}, tried)
}
