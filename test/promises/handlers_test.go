package promises_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/postern-outbox/postern/subscriber"
)

var errScripted = errors.New("scripted failure")

// randomSubscriber returns a subscriber of a random shape that follows each message's script.
func (r *run) randomSubscriber(random *rand.Rand) subscriber.Config {
	cfg := subscriber.Config{
		Queue: queue, HoldKeys: r.holdKeys, Lease: patience, ShutdownTimeout: patience,
		Workers: pick(random, 1, 2, 8), LeaseSize: pick(random, 0, 1, 3, 20), FlushSize: pick(random, 0, 1, 5),
		MaxBytes: pick[int64](random, 0, 0, 200), AsyncAck: random.IntN(2) == 0,
		// Expired leases spend attempts too, and must not kill what the script lets live.
		MaxAttempts: 1000,
		Retry:       func(attempt int, _ error) (time.Duration, bool) { return 2 * time.Millisecond, attempt < lastAttempt },
		// With no lease lost, nothing may be left for the poll to find.
		PollInterval: time.Hour,
		Hooks:        subscriber.Hooks{Flushed: r.flushed},
	}
	if r.loseLeases {
		cfg.PollInterval = 20 * time.Millisecond
	}
	if random.IntN(3) == 0 {
		cfg.BatchHandler, cfg.BatchSize, cfg.BatchWait = r.handleBatch, pick(random, 2, 10), pick(random, 0, 3*time.Millisecond)
	} else {
		cfg.Handler = r.handleOne
	}
	return cfg
}

func (r *run) handleOne(ctx context.Context, m *subscriber.Message) error {
	c := r.start(m)[0]
	work := func() error {
		r.dawdle(c)
		return r.perform(ctx, m, c)
	}
	if c.batch%5 == 0 && c.action != panics {
		settle := m.Defer()
		r.background.Go(func() { settle(work()) })
		return nil
	}
	err := work()
	if c.action == panics {
		panic(err)
	}
	return err
}

func (r *run) handleBatch(ctx context.Context, batch []*subscriber.Message) []error {
	calls := r.start(batch...)
	r.dawdle(calls[0])
	errs, broken := make([]error, len(batch)), map[string]bool{}
	for i, m := range batch {
		if broken[m.Key] {
			r.decide(calls[i], overtaken) // and its nil must not delete it
			continue
		}
		errs[i] = r.perform(ctx, m, calls[i])
		broken[m.Key] = errs[i] != nil && m.Key != ""
	}
	return errs
}

// dawdle lets calls overlap. Where leases are lost, some outlast their message's next delivery.
func (r *run) dawdle(c *call) {
	delay := time.Duration(c.batch%4) * time.Millisecond
	if r.loseLeases && c.batch%13 == 0 {
		delay = 100 * time.Millisecond
	}
	time.Sleep(delay)
}

// start records a handler call, and gives each message the next action of its script.
func (r *run) start(batch ...*subscriber.Message) (calls []*call) {
	r.at(func(now tick) {
		for i, delivered := range batch {
			m := r.messages[delivered.ID]
			if delivered.Key != m.Key || !slices.Equal(delivered.Payload, m.Payload) {
				r.t.Errorf("%s arrived changed: %+v", m.ID, delivered)
			}
			c := &call{action: succeed, attempt: delivered.Attempt, batch: now, position: i, started: time.Now()}
			if len(m.calls) < len(m.script) {
				c.action = m.script[len(m.calls)]
			}
			m.calls, r.calls[delivered], calls = append(m.calls, c), c, append(calls, c)
		}
	})
	return calls
}

func (r *run) decide(c *call, a action) {
	r.at(func(now tick) { c.action, c.decided, c.ended = a, now, time.Now() })
}

func (r *run) perform(ctx context.Context, m *subscriber.Message, c *call) error {
	if r.ackInTx && (c.action == succeed || c.action == fail) {
		return r.performInTx(context.WithoutCancel(ctx), m, c)
	}
	r.decide(c, c.action)
	switch c.action {
	case succeed:
		return nil
	case retryAfter:
		return subscriber.RetryAfter(namedDelay, errScripted)
	case snooze:
		return subscriber.Snooze(namedDelay)
	case reject:
		return subscriber.Reject(errScripted)
	case pause:
		return subscriber.Pause(0, errScripted)
	}
	return errScripted
}

// performInTx acknowledges, and then commits or rolls back. It ignores the loss of
// its context, as a frozen process would, which leaves only the database to stop it.
func (r *run) performInTx(ctx context.Context, m *subscriber.Message, c *call) error {
	err := pgx.BeginFunc(ctx, r.handlerPool, func(tx pgx.Tx) error {
		if err := m.AckTx(ctx, tx); err != nil {
			r.decide(c, fenced)
			return err
		}
		time.Sleep(time.Duration(c.batch%3) * time.Millisecond)
		if r.decide(c, c.action); c.action == fail {
			return errScripted
		}
		return nil
	})
	if err != nil && !errors.Is(err, errScripted) && !(r.loseLeases && errors.Is(err, subscriber.ErrLeaseLost)) {
		r.t.Errorf("acknowledge %s: %v", m.ID, err)
	}
	return err
}

func (r *run) flushed(_ string, results []subscriber.Result, _ time.Duration) {
	r.at(func(now tick) {
		for _, result := range results {
			if c := r.calls[result.Message]; c != nil {
				c.outcome, c.flushed = result.Outcome, now
			} else if result.Outcome != subscriber.Released && result.Outcome != subscriber.Lost {
				r.t.Errorf("%s was stored as %s without a handler call", result.Message.ID, result.Outcome)
			}
		}
	})
}
