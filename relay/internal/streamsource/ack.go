package streamsource

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"time"
)

// sentAcks is a batch of acknowledgements whose last one asked for a confirmation.
type sentAcks struct {
	replies []string
	at      time.Time
}

func (sr *reader) sendAcks() error {
	s, start := sr.session, time.Now()
	if len(sr.owed) == 0 {
		return nil
	}
	last := len(sr.owed) - 1
	for _, reply := range sr.owed[:last] {
		if err := s.conn.Publish(reply, bodyAck); err != nil {
			return err
		}
	}
	confirmation := s.newReply()
	if err := s.conn.PublishRequest(sr.owed[last], confirmation, bodyAck); err != nil {
		return err
	}
	if len(s.unconfirmed) >= maxUnconfirmed {
		clear(s.unconfirmed) // Any that are lost come back as redeliveries.
	}
	s.unconfirmed[confirmation] = sentAcks{sr.owed, start}
	sr.owed = nil
	return nil
}

// handBack acknowledges what was stored and returns the rest, in order, for
// the next relay to take at once.
func (sr *reader) handBack() {
	s := sr.session
	if s == nil {
		return
	}
	farewell := min(2*time.Second, sr.config.ShutdownTimeout/10)
	deadline := time.After(farewell)
	sr.takeArrived()
	err := sr.sendAcks()
	for _, sequence := range slices.Sorted(maps.Keys(sr.window.held)) {
		if err == nil {
			err = s.conn.Publish(sr.window.held[sequence].reply, bodyNak)
		}
	}
	if err == nil {
		err = s.conn.FlushTimeout(farewell)
	}
	current := func(reply string) bool { return strings.HasPrefix(reply, s.inbox) }
	for err == nil && slices.ContainsFunc(slices.Collect(maps.Keys(s.unconfirmed)), current) {
		select {
		case msg := <-s.msgs:
			err = sr.receive(msg)
		case <-deadline:
			err = errors.New("no confirmation")
		}
	}
	if err != nil {
		sr.config.Logger.Warn("some messages may be delivered again: their acknowledgement failed", "error", err)
	}
}
