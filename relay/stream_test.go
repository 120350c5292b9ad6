package relay_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/pgsink"
	"github.com/postern-outbox/postern/test/testenv"
)

func TestTheConsumerIsCreatedToFitAndKeptSo(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	wanted, unwanted := messages("a", 3, 0), messages("b", 3, 0)
	for i := range wanted {
		wanted[i].Subject = "orders.paid"
	}
	s.publish(t, append(unwanted, wanted...)...)
	source := s.streamSource(tuning{batchSize: 10})
	source.Stream, source.Subject = "", "orders.paid"
	require.NoError(t, source.Check(t.Context()))
	_, err := s.js.Consumer(t.Context(), "ORDERS", "relay")
	require.ErrorIs(t, err, jetstream.ErrConsumerNotFound, "Check must create nothing")

	sink := &recorder{}
	mustDrain(t, relay.Route{Source: source, Sink: sink})
	sink.requireOnceInOrder(t, wanted)
	assert.Equal(t, 160, s.consumer(t).Config.MaxAckPending)

	source.BatchSize = 20
	mustDrain(t, relay.Route{Source: source, Sink: sink})
	assert.Equal(t, 320, s.consumer(t).Config.MaxAckPending)
	source.Subject = "orders.new"
	assert.ErrorContains(t, source.Check(t.Context()), "subject filter")
}

func TestAnExistingConsumerIsTakenAsItIs(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	published := messages("m", 50, 3)
	s.publish(t, published...)
	config := jetstream.ConsumerConfig{Durable: "relay", MaxDeliver: 3, MaxAckPending: 7, MaxRequestBatch: 5, MaxRequestExpires: time.Second}
	_, err := s.js.CreateConsumer(t.Context(), "ORDERS", config)
	require.NoError(t, err)
	sink := &recorder{}
	r := start(t, relay.Route{Source: s.source(tuning{}), Sink: sink})
	assert.Contains(t, r.awaitState(t, 0, relay.Waiting).Reason, "max_deliver")

	config.MaxDeliver = -1
	_, err = s.js.UpdateConsumer(t.Context(), "ORDERS", config)
	require.NoError(t, err)
	sink.await(t, len(published))
	sink.requireOnceInOrder(t, published)
	assert.Equal(t, 7, s.consumer(t).Config.MaxAckPending)
}

func TestAPartialBatchDoesNotWaitForTheFetchToEnd(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	source, sink := s.streamSource(tuning{}), &recorder{}
	source.FetchTimeout = time.Hour
	start(t, relay.Route{Source: source, Sink: sink})
	for i, m := range messages("m", 3, 0) {
		s.publish(t, m)
		sink.await(t, i+1)
	}
}

func TestForeignMessages(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	for _, m := range []*nats.Msg{
		{Subject: "orders", Header: nats.Header{"Status": {"408"}}},
		{Subject: "orders", Header: nats.Header{"Nats-Msg-Id": {"theirs"}, "Tag": {"a", "b"}}},
	} {
		_, err := s.js.PublishMsg(t.Context(), m)
		require.NoError(t, err)
	}
	sink := &recorder{}
	source := s.streamSource(tuning{})
	source.Concurrency = 1
	mustDrain(t, relay.Route{Source: source, Sink: sink})
	stored := sink.stored()
	require.Len(t, stored, 2)
	assert.Regexp(t, `^ORDERS:1:\d+$`, stored[0].Position)
	assert.Equal(t, stored[0].Position, stored[0].ID)
	assert.Equal(t, map[string]string{"Status": "408"}, stored[0].Headers)
	assert.Equal(t, "theirs", stored[1].ID)
	assert.Equal(t, map[string]string{"Tag": "a, b"}, stored[1].Headers)
}

// table returns a sink for a new table, and a function that counts its rows.
func table(t *testing.T, key string) (relay.Sink, func() int) {
	t.Helper()
	pool := testenv.Pool(t)
	schema := testenv.Schema(t, pool)
	sink, err := pgsink.New(pgsink.Config{Database: testenv.URL(t), Table: schema + ".records", Create: true, Key: key})
	require.NoError(t, err)
	t.Cleanup(func() { _ = sink.Close() })
	return sink, func() (rows int) {
		_ = pool.QueryRow(t.Context(), "SELECT count(*) FROM "+pgx.Identifier{schema, "records"}.Sanitize()).Scan(&rows)
		return rows
	}
}

func TestARecreatedStreamRepeatsNoPosition(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	sink, rows := table(t, "position")
	start(t, relay.Route{Source: s.source(tuning{}), Sink: sink})
	s.publish(t, messages("m", 5, 0)...)
	eventually(t, "the first are stored", func() bool { return rows() == 5 })

	require.NoError(t, s.js.DeleteStream(t.Context(), "ORDERS"))
	_, err := s.js.CreateStream(t.Context(), ordersStream)
	require.NoError(t, err)
	s.publish(t, messages("m", 5, 0)...)
	eventually(t, "the same sequences are stored again", func() bool { return rows() == 10 })
}

func TestAnOldStreamsMessageAcknowledgesNoNewOne(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	s.publish(t, messages("old", 1, 0)...)
	release := make(chan struct{})
	var writes atomic.Int32
	sink := &recorder{before: func(ctx context.Context, batch []relay.Message) {
		writes.Add(1)
		if batch[0].ID == "old000000" {
			<-release
		} else {
			<-ctx.Done()
		}
	}}
	r := startWith(t, relay.Config{Routes: []relay.Route{{Source: s.source(tuning{}), Sink: sink}}, ShutdownTimeout: time.Second})
	eventually(t, "the old one is being written", func() bool { return writes.Load() == 1 })
	require.NoError(t, s.js.DeleteStream(t.Context(), "ORDERS"))
	_, err := s.js.CreateStream(t.Context(), ordersStream)
	require.NoError(t, err)
	s.publish(t, messages("new", 1, 0)...)
	eventually(t, "the new one is being written", func() bool { return writes.Load() == 2 })
	close(release)
	sink.await(t, 1)
	require.NoError(t, r.stop())

	next := &recorder{}
	mustDrain(t, relay.Route{Source: s.source(tuning{}), Sink: next})
	assert.Equal(t, []string{"new000000"}, ids(next.stored()))
}

// afterCommit calls a function once its first write is committed.
type afterCommit struct {
	relay.Sink
	then func()
}

func (a afterCommit) Write(ctx context.Context, batch []relay.Message) []error {
	defer a.then()
	return a.Sink.Write(ctx, batch)
}

func TestAnAckThatFailsAfterTheCommit(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	s.publish(t, messages("m", 20, 0)...)
	sink, rows := table(t, "id")
	source := s.source(tuning{lease: time.Second})
	r := start(t, relay.Route{Source: source, Sink: afterCommit{sink, sync.OnceFunc(s.server.Stop)}})
	assert.Contains(t, r.awaitState(t, 0, relay.Waiting).Reason, "source: ")

	t.Log("the relay goes on, and sends the acknowledgements it owes")
	require.NoError(t, s.server.Start())
	s.publish(t, messages("n", 20, 0)...)
	eventually(t, "all are acknowledged", func() bool { return rows() == 40 && s.remaining(t) == 0 })
	require.NoError(t, r.stop())

	t.Log("a relay that ends first leaves a redelivery, which the table ignores")
	s.publish(t, messages("o", 1, 0)...)
	r = start(t, relay.Route{Source: source, Sink: afterCommit{sink, sync.OnceFunc(s.server.Stop)}})
	r.awaitState(t, 0, relay.Waiting)
	require.NoError(t, r.stop())
	require.Equal(t, 41, rows())
	require.NoError(t, s.server.Start())
	assert.Positive(t, mustDrain(t, relay.Route{Source: source, Sink: sink}).Delivered)
	assert.Equal(t, 41, rows())
}

func TestReplay(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	published := messages("m", 4, 1)
	published[0].Subject, published[0].Headers = "orders.paid", map[string]string{"Note": " kept "}
	// This one fits the server's limit, and with the dead letter's headers would not.
	published[1].Payload = make([]byte, s.js.Conn().MaxPayload()-120)
	s.publish(t, published...)
	var offered []relay.Message
	refusing := (&recorder{}).answer(func(m relay.Message) error {
		offered = append(offered, m)
		return relay.Reject(errors.New("no such column"))
	})
	source := s.streamSource(tuning{})
	assert.EqualValues(t, 4, mustDrain(t, relay.Route{Source: source, Sink: refusing}).DeadLettered)

	source.Replay = true
	_, err := drain(t, relay.Route{Source: source, Sink: (&recorder{}).answer(always(relay.Unavailable(err500)))})
	require.ErrorContains(t, err, "replay stopped")
	require.Len(t, s.deadLetters(t), 4)

	sink := (&recorder{}).answer(only(published[2].ID, relay.Reject(err500)))
	_, err = drain(t, relay.Route{Source: source, Sink: sink})
	require.ErrorContains(t, err, "refused again: 1")
	assert.Equal(t, map[string]string{published[2].ID: "no such column"}, s.deadLetters(t))
	mustDrain(t, relay.Route{Source: source, Sink: sink.answer(nil)})

	replayed := sink.stored()
	require.Len(t, replayed, 4)
	for i, original := range []relay.Message{offered[0], offered[1], offered[3], offered[2]} {
		assert.True(t, original.Time.Equal(replayed[i].Time))
		replayed[i].Time = original.Time
		if len(replayed[i].Headers) == 0 {
			replayed[i].Headers = nil
		}
		assert.True(t, assert.ObjectsAreEqual(original, replayed[i]), "message %s changed", original.ID)
	}
	dead, err := s.js.Stream(t.Context(), deadStream)
	require.NoError(t, err)
	assert.Zero(t, dead.CachedInfo().State.Msgs)
}

func TestHeadersAtTheServersLimitStillMakeADeadLetter(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	published := messages("m", 1, 1)
	published[0].Headers = map[string]string{"Note": strings.Repeat("x", 65_400)}
	s.publish(t, published...)
	source, sink := s.streamSource(tuning{}), (&recorder{}).answer(always(relay.Reject(err500)))
	assert.EqualValues(t, 1, mustDrain(t, relay.Route{Source: source, Sink: sink}).DeadLettered)

	source.Replay = true
	mustDrain(t, relay.Route{Source: source, Sink: sink.answer(nil)})
	sink.requireOnceInOrder(t, published)
	replayed := sink.stored()[0]
	replayed.Origin, replayed.Position, replayed.Time = published[0].Origin, "", time.Time{}
	assert.True(t, assert.ObjectsAreEqual(published[0], replayed), "the message changed")
}

func TestNoAckUntilTheDeadLetterIsStored(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	full := jetstream.StreamConfig{Name: deadStream, Subjects: []string{"postern.dead.>"}, MaxMsgSize: 1}
	_, err := s.js.CreateStream(t.Context(), full)
	require.NoError(t, err)
	s.publish(t, append(messages("bad", 1, 0), messages("good", 1, 0)...)...)
	sink := (&recorder{}).answer(only("bad", relay.Reject(err500)))
	r := start(t, relay.Route{Source: s.source(tuning{}), Sink: sink})
	assert.Contains(t, r.awaitState(t, 0, relay.Waiting).Reason, "store a dead letter")
	eventually(t, "it is tried again", func() bool { return sink.triesOf("bad000000") >= 2 })
	assert.Equal(t, 1, s.remaining(t))

	full.MaxMsgSize = -1
	_, err = s.js.UpdateStream(t.Context(), full)
	require.NoError(t, err)
	eventually(t, "it is acknowledged", func() bool { return s.remaining(t) == 0 })
	assert.Len(t, s.deadLetters(t), 1)
	r.awaitState(t, 0, relay.Running)
}

func TestARouteResumesWhenItsWouldBeDeadLetterIsDelivered(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	s.publish(t, messages("m", 1, 0)...)
	source, sink := s.streamSource(tuning{}), (&recorder{}).answer(always(relay.Reject(err500)))
	source.DeadLetterSubject = "orders.dead"
	r := start(t, relay.Route{Source: source, Sink: sink})
	require.Contains(t, r.awaitState(t, 0, relay.Waiting).Reason, "store a dead letter")
	sink.answer(nil)
	r.awaitState(t, 0, relay.Running)
}

func TestReplayTakesNoLetterForTheServersSignal(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	_, err := s.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: deadStream, Subjects: []string{"postern.dead.>"}, AllowDirect: true})
	require.NoError(t, err)
	published := messages("m", 2, 1)
	published[0].Payload, published[0].Headers = nil, map[string]string{"Status": "404"}
	s.publish(t, published...)
	source, sink := s.streamSource(tuning{}), (&recorder{}).answer(always(relay.Reject(err500)))
	mustDrain(t, relay.Route{Source: source, Sink: sink})

	source.Replay = true
	mustDrain(t, relay.Route{Source: source, Sink: sink.answer(nil)})
	sink.requireOnceInOrder(t, published)
	assert.Equal(t, published[0].Headers, sink.stored()[0].Headers)
}

func TestDeadLettersDoNotLoopIntoTheirStream(t *testing.T) {
	t.Parallel()
	s := newStream(t)
	s.publish(t, messages("m", 1, 0)...)
	source := s.streamSource(tuning{})
	source.DeadLetterSubject = "orders.dead"
	r := start(t, relay.Route{Source: source, Sink: (&recorder{}).answer(always(relay.Reject(err500)))})
	assert.True(t, strings.Contains(r.awaitState(t, 0, relay.Waiting).Reason, "leads back into stream ORDERS"))
}
