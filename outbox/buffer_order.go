package outbox

import (
	"fmt"
	"maps"
	"time"
)

// republishWithin is how long a key waits for its failed messages to be published
// again. Without a limit, one failure would end the key for a caller who never does.
const republishWithin = 30 * time.Second

// gaps keeps a key's messages from overtaking those that failed in a [Buffer].
// The zero value has none.
type gaps struct {
	byKey   map[queueKey]*gap
	sweepAt time.Time
}

type queueKey struct{ queue, key string }

// gap is the failed messages of one key.
type gap struct {
	ids     []string // in the order in which they must come again
	missing map[string]bool
	resent  int // how many of ids are in the statement under way
	until   time.Time
	err     error
}

func (g *gap) add(id string) {
	if !g.missing[id] {
		g.ids, g.missing[id] = append(g.ids, id), true
	}
}

// admit returns the messages that may be sent, and an error at the index of each
// of the others. Call settle with the result before the next call.
func (gs *gaps) admit(msgs []Message, accepted time.Time) (admitted []Message, refused map[int]error) {
	if len(gs.byKey) == 0 {
		return msgs, nil
	}
	if accepted.After(gs.sweepAt) {
		maps.DeleteFunc(gs.byKey, func(_ queueKey, g *gap) bool { return accepted.After(g.until) })
		gs.sweepAt = accepted.Add(time.Second)
	}
	refused = map[int]error{}
	for i, m := range msgs {
		if g := gs.byKey[queueKey{m.Queue, m.Key}]; g != nil && g.resent < len(g.ids) {
			if m.ID != g.ids[g.resent] {
				g.add(m.ID)
				refused[i] = g.err
				continue
			}
			g.resent++
		}
		admitted = append(admitted, m)
	}
	return admitted, refused
}

// settle takes in the result of the statement that sent msgs.
func (gs *gaps) settle(msgs []Message, err error, now time.Time) {
	if err != nil {
		gs.open(msgs, err, now)
		return
	}
	for i := 0; i < len(msgs) && len(gs.byKey) > 0; i++ {
		key := queueKey{msgs[i].Queue, msgs[i].Key}
		if g := gs.byKey[key]; g != nil {
			delete(g.missing, g.ids[0])
			if g.ids, g.resent = g.ids[1:], 0; len(g.ids) == 0 {
				delete(gs.byKey, key)
			}
		}
	}
}

func (gs *gaps) open(failed []Message, cause error, now time.Time) {
	if gs.byKey == nil {
		gs.byKey = map[queueKey]*gap{}
	}
	err := fmt.Errorf("outbox: an earlier message of its key failed; publish the key's failed messages again, in order and under the same ids: %w", cause)
	for _, m := range failed {
		if m.Key == "" {
			continue
		}
		key := queueKey{m.Queue, m.Key}
		g := gs.byKey[key]
		if g == nil {
			g = &gap{missing: map[string]bool{}}
			gs.byKey[key] = g
		}
		g.add(m.ID)
		g.resent, g.until, g.err = 0, now.Add(republishWithin), err
	}
}
