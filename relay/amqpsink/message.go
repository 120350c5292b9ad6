package amqpsink

import (
	"fmt"
	"regexp"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/header"
)

// maxShort is the limit of AMQP's short strings. A longer one ends the connection.
const maxShort = 255

// command matches the headers that RabbitMQ or its plugins would obey or trust.
// They are not forwarded.
var command = regexp.MustCompile(`^(CC|BCC|x-(delay|death|delivery-count|deduplication-header|cache-ttl|received-from|(first|last)-death-.*|stream-.*))$`)

type publishing struct {
	amqp.Publishing
	routingKey string
	// frameBytes is at least the size of the frame with the properties.
	frameBytes int
}

func (s *Sink) prepare(m *relay.Message) (*publishing, error) {
	routingKey, err := s.routingKey.Render(m)
	if err != nil {
		return nil, relay.Reject(err)
	}
	// The default exchange confirms these without storing them.
	if s.config.Exchange == "" && strings.HasPrefix(routingKey, "amq.rabbitmq.reply-to") {
		return nil, relay.Reject(fmt.Errorf("the routing key %.60q names no queue", routingKey))
	}
	p := &publishing{routingKey: routingKey, frameBytes: 4 * maxShort, Publishing: amqp.Publishing{
		DeliveryMode: amqp.Persistent, MessageId: m.ID, Timestamp: m.Time, Body: m.Payload,
		Headers: make(amqp.Table, len(m.Headers)+4),
	}}
	longestName := 0
	for name, value := range header.All(m) {
		if command.MatchString(name) {
			continue
		}
		if strings.EqualFold(name, "Content-Type") && len(value) <= maxShort {
			p.ContentType = value
		}
		const lengths = 6
		p.Headers[name], longestName = value, max(longestName, len(name))
		p.frameBytes += len(name) + len(value) + lengths
	}
	if max(len(routingKey), len(m.ID), longestName) > maxShort {
		return nil, relay.Reject(fmt.Errorf("AMQP allows %d bytes each, but the routing key has %d, the id %d and the longest header name %d",
			maxShort, len(routingKey), len(m.ID), longestName))
	}
	return p, nil
}
