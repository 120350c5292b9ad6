package demo

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/postern-outbox/postern/cmd/postern/internal/human"
	"github.com/postern-outbox/postern/internal/natsconn"
	"github.com/postern-outbox/postern/outbox"
)

// ledger remembers what was published, and compares what arrives with it.
// commit and rollBack are safe for concurrent use, and come before any arrival.
type ledger struct {
	mu         sync.Mutex
	committed  map[string]*ledgerEntry
	rolledBack map[string]bool
	// keys holds the position of each key's latest arrival.
	keys   map[string]int
	faults map[string][]string // ids, by what is wrong with them
}

type ledgerEntry struct {
	position int    // in the order of commits, from 1
	key      string // as it is written in a header
	payload  [sha256.Size]byte
	arrived  bool
}

func newLedger() *ledger {
	return &ledger{committed: map[string]*ledgerEntry{}, rolledBack: map[string]bool{}, keys: map[string]int{}, faults: map[string][]string{}}
}

func (l *ledger) commit(messages []outbox.Message, receipts []outbox.Receipt) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, m := range messages {
		l.committed[receipts[i].ID] = &ledgerEntry{position: len(l.committed) + 1, key: natsconn.EncodeValue(m.Key), payload: sha256.Sum256(m.Payload)}
	}
}

func (l *ledger) rollBack(id string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.rolledBack[id] = true
}

func (l *ledger) arrive(id, key string, payload []byte) {
	entry, fault := l.committed[id], ""
	switch {
	case l.rolledBack[id]:
		fault = "stored though rolled back"
	case entry == nil:
		fault = "never published"
	case entry.arrived:
		fault = "stored twice"
	case entry.key != key || entry.payload != sha256.Sum256(payload):
		fault = "changed"
	case entry.position < l.keys[key]:
		fault = "out of order"
	case key != "":
		l.keys[key] = entry.position
	}
	if entry != nil {
		entry.arrived = true
	}
	if fault != "" {
		l.faults[fault] = append(l.faults[fault], id)
	}
}

// differences says what is wrong once everything has arrived.
func (l *ledger) differences() (lines []string) {
	faults := maps.Clone(l.faults)
	for id, entry := range l.committed {
		if !entry.arrived {
			faults["lost"] = append(faults["lost"], id)
		}
	}
	for _, fault := range slices.Sorted(maps.Keys(faults)) {
		lines = append(lines, fmt.Sprintf("%s %s, such as %q", human.Count(len(faults[fault]), "message"), fault, faults[fault][0]))
	}
	return lines
}

// ReadStream calls visit with every message that a stream holds, in order.
func ReadStream(ctx context.Context, natsURL, name string, visit func(id, key string, payload []byte)) error {
	conn, err := nats.Connect(natsURL)
	if err != nil {
		return err
	}
	defer conn.Close()
	js, err := jetstream.New(conn)
	if err != nil {
		return err
	}
	stream, err := js.Stream(ctx, name)
	if err != nil {
		return err
	}
	consumer, err := stream.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{})
	if err != nil {
		return err
	}
	messages, err := consumer.Messages(jetstream.PullMaxBytes(2 * outbox.DefaultMaxPayloadBytes))
	if err != nil {
		return err
	}
	defer messages.Stop()
	for range stream.CachedInfo().State.Msgs {
		m, err := messages.Next(jetstream.NextContext(ctx))
		if err != nil {
			return err
		}
		visit(m.Headers().Get(natsconn.IDHeader), m.Headers().Get(natsconn.KeyHeader), m.Data())
	}
	return nil
}
