package sinktest

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/postern-outbox/postern/relay"
)

func checkDeliversNothing(t *trial) {
	if err := t.sink.Check(t.Context()); err != nil {
		t.Errorf("Check: %v", err)
	}
	t.mustStore(t.sink, nil)
	if stored := t.Read(t.T); len(stored) > 0 {
		t.Errorf("%d messages are stored after Check and an empty batch", len(stored))
	}
}

func bytesArriveUnchanged(t *trial) {
	payloads := [][]byte{
		nil,
		{},
		[]byte(`{"n":12345678901234567890,"n":1.10,"nul":"\u0000","half":"\ud800", "html":"<&>"}`),
		[]byte("{\r\n  \"pretty\": true\r\n}\n"),
		[]byte(` 1 `),
		[]byte(`null`),
		[]byte(`"a JSON string"`),
		[]byte("text: 'quoted' \"twice\" \\ ? $1 %s \t\n\u2028 日本語 🚪"),
		[]byte("nul\x00inside"),
		{0xff, 0xfe, 0x00, 0x80},
		bytes.Repeat([]byte("0123456789abcdef"), 2048),
	}
	batch := t.messages(make([]string, len(payloads))...)
	for i, payload := range payloads {
		batch[i].Payload = payload
	}
	batch[0].Headers = nil
	t.mustStore(t.sink, batch)
	t.expect(batch)
}

func orderPerKey(t *trial) {
	var all []relay.Message
	for range 3 {
		batch := t.messages(slices.Repeat([]string{"a", "b", "a", "", "a", "c"}, 10)...)
		t.mustStore(t.sink, batch)
		all = append(all, batch...)
	}
	t.expect(all)
}

func rejectedAlone(t *trial) {
	batch := t.messages("a", "b", "", "a", "b", "", "a", "b", "c", "")
	spoiled, behind := []int{0, 4, 5}, []int{3, 6, 7}
	for _, i := range spoiled {
		t.Spoil(&batch[i])
	}
	var stored, again []relay.Message
	for i, err := range t.write(t.Context(), t.sink, batch) {
		switch {
		case slices.Contains(spoiled, i):
			if !is[*relay.RejectedError](err) || err.Error() == "" {
				t.Errorf("spoiled message %d got %v, want a rejection with its reason", i, err)
			}
		case slices.Contains(behind, i):
			if again = append(again, batch[i]); !errors.Is(err, relay.ErrSkipped) {
				t.Errorf("message %d, behind a rejected one of its key, got %v, want ErrSkipped", i, err)
			}
		default:
			if stored = append(stored, batch[i]); err != nil {
				t.Errorf("message %d failed for its neighbour's fault: %v", i, err)
			}
		}
	}
	t.expect(stored)
	t.mustStore(t.sink, again)
	t.expect(append(stored, again...))
}

// refusedAlone wants a plain error, which a route counts against the message
// only while the destination takes others. Unavailable would never count, and
// a rejection would not give the operator time.
func refusedAlone(t *trial) {
	if t.Refuse == nil {
		return
	}
	batch := t.messages(append([]string{"a", "b", "a", ""}, slices.Repeat([]string{"b", "c", ""}, 20)...)...)
	t.Refuse(&batch[0])
	t.Refuse(&batch[3])
	var stored []relay.Message
	for i, err := range t.write(t.Context(), t.sink, batch) {
		switch i {
		case 0, 3:
			if err == nil || is[*relay.RejectedError](err) || is[*relay.UnavailableError](err) || errors.Is(err, relay.ErrSkipped) {
				t.Errorf("refused message %d got %T (%v), want a plain error", i, err, err)
			}
		case 2:
			if !errors.Is(err, relay.ErrSkipped) {
				t.Errorf("message %d, behind a refused one of its key, got %v, want ErrSkipped", i, err)
			}
		default:
			if stored = append(stored, batch[i]); err != nil {
				t.Errorf("message %d failed for its neighbour's fault: %v", i, err)
			}
		}
	}
	t.expect(stored)
}

// sharedID writes what two queues with one id give, and a stream that reuses one.
func sharedID(t *trial) {
	if !t.TellsApart {
		return
	}
	batch := slices.Repeat(t.messages(""), 5)
	for i, source := range [][2]string{{"one", ""}, {"two", ""}, {"S", "S:1:10"}, {"S", "S:2:20"}, {"S", "S:3:30"}} {
		batch[i].Origin, batch[i].Position, batch[i].Payload = source[0], source[1], fmt.Append(nil, i)
	}
	writes := [][]relay.Message{batch[:1], batch[1:2], batch[2:4], batch[4:]}
	if t.Deduplicates {
		writes = slices.Repeat(writes, 2)
	}
	for _, write := range writes {
		t.mustStore(t.sink, write)
	}
	var positions []string
	for _, m := range t.stored() {
		positions = append(positions, m.Position)
	}
	slices.Sort(positions)
	if want := []string{"", "", "S:1:10", "S:2:20", "S:3:30"}; !slices.Equal(positions, want) {
		t.Errorf("the stored messages have the positions %q, want %q", positions, want)
	}
}

func redelivery(t *trial) {
	batch := t.messages("a", "a", "")
	t.mustStore(t.sink, batch)
	t.mustStore(t.own(t.Open(t.T)), batch)
	if t.Deduplicates {
		t.expect(batch)
	} else if n := len(t.stored()); n != 2*len(batch) {
		t.Errorf("%d messages are stored, want each of %d twice; or set Deduplicates", n, len(batch))
	}
}

// hostileMessages lets the sink store or refuse each odd message. It must not
// obey one, call the destination unavailable for it, or let it harm its neighbours.
func hostileMessages(t *trial) {
	long := strings.Repeat("x", 5000)
	var changes []func(*relay.Message)
	for _, subject := range []string{"../x", "/", "a.>", "a b\r\nPUB x 0", "'; DROP TABLE x; --", "nul\x00", "\xff", "", long} {
		changes = append(changes, func(m *relay.Message) { m.Subject = subject })
	}
	for _, header := range [][2]string{
		{"Nats-Msg-Id", "same"}, {"Nats-Msg-Id", "same"}, {"Nats-Rollup", "all"}, {"Nats-Expected-Stream", "other"},
		{"Host", "other.invalid"}, {"Content-Length", "1"}, {"Transfer-Encoding", "chunked"}, {"Connection", "close"},
		{"CC", "other"}, {"BCC", "other"}, {"Postern-Id", "forged"}, {"postern-id", "forged"}, {"Postern-Key", "forged"},
		{"Note", "a\r\nInjected: yes"}, {"a\r\nInjected", "yes"}, {"", "nameless"}, {"Note", "\x00\xff"},
		{long, "long name"}, {"Note", strings.Repeat(long, 40)},
	} {
		changes = append(changes, func(m *relay.Message) { m.Headers[header[0]] = header[1] })
	}
	var batch []relay.Message
	for _, change := range changes {
		pair := t.messages("", "")
		change(&pair[0])
		batch = append(batch, pair...)
	}
	var stored []relay.Message
	for i, err := range t.write(t.Context(), t.sink, batch) {
		m := batch[i]
		switch hostile := i%2 == 0; {
		case err == nil:
			if hostile {
				m.Headers = nil // A header that would be a command may be left out.
			}
			stored = append(stored, m)
		case !hostile:
			t.Errorf("message %s failed for its neighbour's fault: %v", m.ID, err)
		case is[*relay.UnavailableError](err):
			t.Errorf("subject %.30q with headers %.30q would pause the route: %v", m.Subject, m.Headers, err)
		}
	}
	t.expect(stored)
	for _, m := range t.stored() {
		if m.Headers["Injected"] != "" {
			t.Errorf("message %s gained a header from a line break", m.ID)
		}
	}
}

// concurrentWrites uses two sinks, as two relays would.
func concurrentWrites(t *trial) {
	sinks := []relay.Sink{t.sink, t.own(t.Open(t.T))}
	var all []relay.Message
	var writers sync.WaitGroup
	for writer := range 6 {
		messages := t.messages(slices.Repeat([]string{fmt.Sprint(writer), ""}, 20)...)
		all = append(all, messages...)
		writers.Go(func() {
			for batch := range slices.Chunk(messages, 10) {
				t.mustStore(sinks[writer%2], batch)
			}
		})
	}
	writers.Wait()
	t.expect(all)
}
