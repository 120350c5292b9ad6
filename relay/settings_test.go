package relay_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/subscriber"
)

func TestTrustedRefusalsAreDeadLetteredAtOnce(t *testing.T) {
	forEachSource(t, func(t *testing.T, f fixture) {
		f.publish(t, messages("m", 30, 0)...)
		sink := (&recorder{}).answer(always(err400))
		assert.EqualValues(t, 30, mustDrain(t, relay.Route{Source: f.source(tuning{}), Sink: sink, TrustRefusals: true}).DeadLettered)
		assert.Equal(t, 30, sink.triesOf(""))
	})
}

func TestGivingUpEndsEveryKindOfFailure(t *testing.T) {
	for name, outcome := range map[string]error{"failing": err500, "unavailable": relay.Unavailable(err500), "refusing": relay.Reject(err500)} {
		t.Run(name, func(t *testing.T) {
			forEachSource(t, func(t *testing.T, f fixture) {
				f.publish(t, messages("m", 40, 0)...)
				source, began := f.source(tuning{retry: subscriber.Constant(time.Hour), giveUpAfter: time.Second}), time.Now()
				r := start(t, relay.Route{Source: source, Sink: (&recorder{}).answer(always(outcome))})
				eventually(t, "all are dead", func() bool { return r.Status()[0].DeadLettered == 40 })
				assert.GreaterOrEqual(t, time.Since(began), time.Second)
				assert.Equal(t, "gave up after 1s: "+err500.Error(), f.deadLetters(t)["m000000"])
				assert.GreaterOrEqual(t, r.Status()[0].Postponed, int64(40))
				r.awaitState(t, 0, relay.Running)
			})
		})
	}
}
