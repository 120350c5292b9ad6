package relay_test

// One message must not stop the rest, and an outage must not count against the messages.

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/subscriber"
)

var (
	err400 = relay.Reject(errors.New("400 Bad Request"))
	err403 = errors.New("403 Forbidden")
)

func TestOneFailingMessageHoldsUpNoOther(t *testing.T) {
	for name, outcome := range map[string]error{"failing": err403, "unavailable": relay.Unavailable(err403)} {
		for _, bad := range []struct {
			name    string
			n, keys int
		}{{"one", 1, 0}, {"one with a key", 1, 1}, {"three", 3, 3}} {
			t.Run(name+"/"+bad.name, func(t *testing.T) {
				forEachSource(t, func(t *testing.T, f fixture) {
					f.publish(t, messages("bad", bad.n, bad.keys)...)
					sink := (&recorder{}).answer(only("bad", outcome))
					r := start(t, relay.Route{Source: f.source(tuning{maxAttempts: 1}), Sink: sink})
					eventually(t, "they have been tried again", func() bool { return sink.triesOf("") >= bad.n+3 })
					assert.Contains(t, r.awaitState(t, 0, relay.Waiting).Reason, "403")

					good, tries := messages("good", 100, 0), sink.triesOf("bad000000")
					f.publish(t, good...)
					sink.await(t, len(good))
					if name == "failing" {
						more := messages("more", 10_000, 0)
						eventually(t, "they are dead", func() bool {
							f.publish(t, more[0])
							more = more[1:]
							return int(r.Status()[0].DeadLettered) == bad.n
						})
						return
					}
					eventually(t, "it is still tried", func() bool { return sink.triesOf("bad000000") > tries+1 })
					assert.Zero(t, r.Status()[0].Retried+r.Status()[0].DeadLettered)
				})
			})
		}
	}
}

func TestMessagesWithAnUnknownKeyHoldUpNoOther(t *testing.T) {
	forEachSource(t, func(t *testing.T, f fixture) {
		sealed := messages("sealed", 150, 0)
		for i, m := range sealed {
			out := outbox.Message{ID: m.ID, Payload: m.Payload}
			require.NoError(t, ring(t, "a").Seal(t.Context(), &out))
			sealed[i].Headers, sealed[i].Payload = out.Headers, out.Payload
		}
		f.publish(t, append(sealed, messages("plain", 10, 0)...)...)
		sink := &recorder{}
		r := start(t, relay.Route{Source: f.source(tuning{batchSize: 20, maxAttempts: 1}), Sink: sink, Decrypt: ring(t, "b")})
		sink.await(t, 10)
		assert.Zero(t, r.Status()[0].DeadLettered)
	})
}

func TestARunOfRefusalsIsAnOutage(t *testing.T) {
	for name, c := range map[string]struct{ batchSize, accepted int }{
		"one write": {500, 0}, "single messages": {1, 0}, "from the middle of a write": {50, 70},
	} {
		t.Run(name, func(t *testing.T) {
			forEachSource(t, func(t *testing.T, f fixture) {
				const n = 500
				f.publish(t, messages("m", n, 0)...)
				var answers atomic.Int32
				sink := (&recorder{}).answer(func(relay.Message) error {
					if int(answers.Add(1)) <= c.accepted {
						return nil
					}
					return err400
				})
				r := start(t, relay.Route{Source: f.source(tuning{batchSize: c.batchSize}), Sink: sink})
				assert.Contains(t, r.awaitState(t, 0, relay.Waiting).Reason, "400 Bad Request")
				tries := sink.triesOf("")
				eventually(t, "the sink has been probed", func() bool { return sink.triesOf("") >= tries+8 })

				sink.answer(nil)
				eventually(t, "none is left", func() bool { return f.remaining(t) == 0 })
				assert.LessOrEqual(t, len(f.deadLetters(t)), 10)
				assert.Len(t, sink.stored(), n-len(f.deadLetters(t)))
				r.awaitState(t, 0, relay.Running)
			})
		})
	}
}

func TestADrainEndsOnARunOfRefusals(t *testing.T) {
	forEachSource(t, func(t *testing.T, f fixture) {
		f.publish(t, messages("m", 100, 0)...)
		_, err := drain(t, relay.Route{Source: f.source(tuning{}), Sink: (&recorder{}).answer(always(err400))})
		require.ErrorContains(t, err, "400 Bad Request")
		assert.LessOrEqual(t, len(f.deadLetters(t)), 10)
		assert.Equal(t, 100-len(f.deadLetters(t)), f.remaining(t))
	})
}

func TestARunOfRefusalsAheadOfSuccessesIsDeadLettered(t *testing.T) {
	forEachSource(t, func(t *testing.T, f fixture) {
		f.publish(t, append(messages("bad", 30, 0), messages("good", 100, 0)...)...)
		status := mustDrain(t, relay.Route{Source: f.source(tuning{}), Sink: (&recorder{}).answer(only("bad", err400))})
		assert.Equal(t, []int64{100, 30}, []int64{status.Delivered, status.DeadLettered})
	})
}

func TestPostponedRefusalsAreDeadLetteredAfterASuccess(t *testing.T) {
	forEachSource(t, func(t *testing.T, f fixture) {
		f.publish(t, messages("bad", 30, 0)...)
		r := start(t, relay.Route{Source: f.source(tuning{}), Sink: (&recorder{}).answer(only("bad", err400))})
		r.awaitState(t, 0, relay.Waiting)
		good := messages("good", 10_000, 0)
		eventually(t, "they are dead", func() bool {
			f.publish(t, good[0])
			good = good[1:]
			return r.Status()[0].DeadLettered == 30
		})
		assert.Zero(t, r.Status()[0].Retried)
	})
}

func TestAMessageThatFailsOnAQuietRouteBacksOff(t *testing.T) {
	forEachSource(t, func(t *testing.T, f fixture) {
		f.publish(t, messages("bad", 1, 0)...)
		sink := (&recorder{}).answer(only("bad", err500))
		r := start(t, relay.Route{Source: f.source(tuning{retry: subscriber.Constant(time.Hour)}), Sink: sink})
		waiting := r.awaitState(t, 0, relay.Waiting)
		assert.Contains(t, waiting.Reason, err500.Error())
		// Nothing signals that a retry, or a check that clears the reason, does not come.
		time.Sleep(7 * time.Second)
		assert.Equal(t, 1, sink.triesOf(""))
		assert.Equal(t, []any{waiting.Reason, waiting.Since}, []any{r.Status()[0].Reason, r.Status()[0].Since})
		if q, ok := f.(*queue); ok {
			var stored string
			require.NoError(t, q.pool.QueryRow(t.Context(), `SELECT last_error FROM "`+q.schema+`".messages WHERE attempts = 0`).Scan(&stored))
			assert.Equal(t, err500.Error(), stored)
		}
	})
}
