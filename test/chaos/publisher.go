//go:build linux

package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/internal/dburl"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/test/chaos/check"
)

const (
	// Besides these, one publisher keeps each transaction open for up to longTransaction.
	briskPublishers = 4
	longTransaction = 3 * time.Second
	// briskRate is the most that they publish per second. Small transactions cost far more per message than large ones.
	briskRate = 1500
	// One more publisher makes up what the run's rate lacks, with from half of bulk to all of it in a transaction.
	bulk = 500
)

// publishers write messages, each call with a ledger row that lists its ids, and keep their own account of them.
type publishers struct {
	pool   *pgxpool.Pool
	outbox *outbox.Publisher
	// stop ends the steady traffic. It lets transactions finish, so that none commits after the run has drained.
	stop func()

	transactions, committed atomic.Int64
	// congested holds the bulk publisher back, so that a rate beyond the machine makes a run longer but not endless.
	congested atomic.Bool

	mu       sync.Mutex
	messages []check.Message
}

func startPublishers(ctx context.Context, url string, o options) (*publishers, error) {
	cfg, err := dburl.Parse(url + "&pool_max_conns=10")
	if err != nil {
		return nil, err
	}
	// With room for those that roll back, so that no publisher waits while millions are copied.
	p := &publishers{messages: make([]check.Message, 0, max(o.messages, 0)*5/4)}
	if p.outbox, err = outbox.New(outbox.Config{}); err != nil {
		return nil, err
	}
	if p.pool, err = pgxpool.NewWithConfig(ctx, cfg); err != nil {
		return nil, err
	}
	running, stop := context.WithCancel(ctx)
	var group sync.WaitGroup
	p.stop = func() {
		stop()
		group.Wait()
	}
	for i := range uint64(briskPublishers + 1) {
		rng := rand.New(rand.NewPCG(o.seed, i+1))
		group.Go(func() {
			for running.Err() == nil {
				began, hold := time.Now(), time.Duration(0)
				if i == briskPublishers {
					hold = time.Duration(rng.Int64N(int64(longTransaction)))
				}
				// Errors are what faults cause. The ledger says what came of the transaction.
				n, _ := p.transact(ctx, func(t *transaction) error { return t.improvise(rng, func() { pause(running, hold) }) })
				pause(running, time.Duration(max(n, 20)*briskPublishers)*time.Second/time.Duration(min(o.rate, briskRate))-time.Since(began))
			}
		})
	}
	group.Go(func() {
		rng := rand.New(rand.NewPCG(o.seed, briskPublishers+2))
		for start := time.Now(); running.Err() == nil; {
			began, n := time.Now(), bulk/2+rng.IntN(bulk/2)
			if float64(p.committed.Load()+int64(n)) <= float64(o.rate)*time.Since(start).Seconds() && !p.congested.Load() {
				_ = p.commit(ctx, bulkMessages(rng, n)...)
			}
			// It catches up at no more than the rate, lest the end of a fault bring a flood.
			pause(running, time.Duration(n)*time.Second/time.Duration(o.rate)-time.Since(began))
		}
	})
	return p, nil
}

// amend changes the account of a message. It reports whether there is one.
func (p *publishers) amend(id int, change func(*check.Message)) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	known := id >= 0 && id < len(p.messages)
	if known {
		change(&p.messages[id])
	}
	return known
}

// transaction is one publisher's open transaction.
type transaction struct {
	*publishers
	ctx    context.Context
	tx     pgx.Tx
	number int64
	// kept holds the ids that no savepoint has undone.
	kept []int
}

var errRollBack = errors.New("rolled back on purpose")

// transact commits what body publishes unless it fails, and returns how many messages that was.
func (p *publishers) transact(ctx context.Context, body func(*transaction) error) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, longTransaction+10*time.Second)
	defer cancel()
	t := &transaction{publishers: p, ctx: ctx, number: p.transactions.Add(1)}
	err := pgx.BeginFunc(ctx, p.pool, func(tx pgx.Tx) error {
		t.tx = tx
		if err := body(t); err != nil {
			return err
		}
		t.stamp(func(m *check.Message, now check.Moment) { m.CommitSent = now })
		return nil
	})
	if err != nil {
		return 0, err
	}
	t.stamp(func(m *check.Message, now check.Moment) { m.Committed = now })
	p.committed.Add(int64(len(t.kept)))
	return len(t.kept), nil
}

// stamp notes the time on the messages that the transaction has kept.
func (t *transaction) stamp(note func(*check.Message, check.Moment)) {
	now := check.Now()
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, id := range t.kept {
		note(&t.messages[id], now)
	}
}

// commit publishes messages in a transaction of their own.
func (p *publishers) commit(ctx context.Context, messages ...outbox.Message) error {
	_, err := p.transact(ctx, func(t *transaction) error { return t.publish(messages, false) })
	return err
}

// insist is commit, tried until it is confirmed. Each try has new ids.
func (p *publishers) insist(ctx context.Context, messages ...outbox.Message) error {
	return eventually(ctx, "a publisher's commit", func(ctx context.Context) error { return p.commit(ctx, messages...) })
}

// improvise makes a few publish calls, undoes some, calls hold, and may ask for a rollback.
func (t *transaction) improvise(rng *rand.Rand, hold func()) error {
	for range 1 + rng.IntN(3) {
		var err error
		switch n := rng.IntN(10); n {
		case 0:
			err = t.publish(randomMessages(rng, 1), true)
		case 1, 2:
			err = t.inSavepoint(randomMessages(rng, 1+rng.IntN(20)), n == 1)
		default:
			err = t.publish(randomMessages(rng, 1+rng.IntN(50)), false)
		}
		if err != nil {
			return err
		}
	}
	if hold(); rng.IntN(10) == 0 {
		return errRollBack
	}
	return nil
}

func randomMessages(rng *rand.Rand, n int) []outbox.Message {
	messages := make([]outbox.Message, n)
	for i := range messages {
		messages[i] = randomMessage(rng)
	}
	return messages
}

// bulkMessages have no hot keys. A key goes into JetStream one round trip at a time, which would bound the whole run.
func bulkMessages(rng *rand.Rand, n int) []outbox.Message {
	messages := randomMessages(rng, n)
	for i := range messages {
		for slices.Contains(hotKeys, messages[i].Key) {
			messages[i].Key = randomKey(rng)
		}
	}
	return messages
}

func (t *transaction) inSavepoint(messages []outbox.Message, undo bool) error {
	savepoint, err := t.tx.Begin(t.ctx)
	if err != nil {
		return err
	}
	before := len(t.kept)
	if err := t.publish(messages, false); err != nil {
		return err
	}
	if !undo {
		return savepoint.Commit(t.ctx)
	}
	t.kept = t.kept[:before]
	return savepoint.Rollback(t.ctx)
}

// publish gives the messages their ids, and writes them and their ledger row.
func (t *transaction) publish(messages []outbox.Message, inSQL bool) error {
	now := check.Now()
	t.mu.Lock()
	first := len(t.messages)
	for i, m := range messages {
		messages[i].ID = strconv.Itoa(first + i)
		t.kept = append(t.kept, first+i)
		t.messages = append(t.messages, check.Message{
			Queue: m.Queue, Key: m.Key, Sum: checksum(m.Queue, m.Key, m.Payload), Tx: t.number, Published: now, Doomed: doomed(m.Payload[0]),
		})
	}
	t.mu.Unlock()

	_, err := t.tx.Exec(t.ctx, `INSERT INTO ledger VALUES ($1, $2)`, first, first+len(messages)-1)
	if err != nil {
		return err
	}
	if !inSQL {
		_, err = t.outbox.Publish(t.ctx, t.tx, messages...)
		return err
	}
	for _, m := range messages {
		_, err := t.tx.Exec(t.ctx, `SELECT postern.publish($1, $2::bytea, key => $3, subject => $4, id => $5)`, m.Queue, m.Payload, m.Key, m.Subject, m.ID)
		if err != nil {
			return err
		}
	}
	return nil
}
