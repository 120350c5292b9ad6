package amqpsink

import (
	"fmt"
	"sync"
	"time"

	"github.com/postern-outbox/postern/relay/internal/ordered"
)

const (
	// nackMemory outlasts the waits between a route's tries.
	nackMemory = 2 * time.Hour
	maxNacked  = 4096
)

// nacks tells a full queue from a message that does not fit. RabbitMQ refuses
// both without a reason, but a full queue refuses more than one message. Its
// refusals must not count against them: a slow consumer makes room for a few at a
// time, so the route would find the exchange working, and dead-letter the backlog.
type nacks struct {
	mu           sync.Mutex
	byRoutingKey map[string]nacked
}

type nacked struct {
	id      string
	several bool
	at      time.Time
}

func (n *nacks) note(p *publishing) {
	n.mu.Lock()
	defer n.mu.Unlock()
	last, known := n.byRoutingKey[p.routingKey]
	if n.byRoutingKey == nil || !known && len(n.byRoutingKey) >= maxNacked {
		n.byRoutingKey = map[string]nacked{}
	}
	several := time.Since(last.at) < nackMemory && (last.several || last.id != p.MessageId)
	n.byRoutingKey[p.routingKey] = nacked{id: p.MessageId, several: several, at: time.Now()}
}

// judge returns the outcome of a message whose refusal has been noted.
func (n *nacks) judge(p *publishing) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	err := fmt.Errorf("RabbitMQ refused the message: a queue for the routing key %q is full or failing, and any other has a copy", p.routingKey)
	if n.byRoutingKey[p.routingKey].several {
		return ordered.Partial(err)
	}
	return err
}
