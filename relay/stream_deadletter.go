package relay

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/postern-outbox/postern/internal/natsconn"
)

// A dead letter is the message with these headers added.
const (
	deadPrefix   = "Postern-Dead-"
	deadError    = deadPrefix + "Error"
	deadAttempts = deadPrefix + "Attempts"
	deadSubject  = deadPrefix + "Subject"
	deadPosition = deadPrefix + "Position"
	deadTime     = deadPrefix + "Time"
	// deadPayload holds the sequence of a message, stored just before, that carries
	// the payload and the producer's headers when they leave no room for these.
	deadPayload = deadPrefix + "Payload"
)

func (s StreamSource) deadLetterSubject(stream string) string {
	if s.DeadLetterSubject != "" {
		return s.DeadLetterSubject
	}
	return "postern.dead." + stream + "." + s.Consumer
}

// storeDeadLetter returns once a stream has acknowledged the dead letter.
func (s StreamSource) storeDeadLetter(ctx context.Context, link *natsconn.Link, m *Message, attempts int, cause error) error {
	conn, err := link.Conn(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*natsconn.RequestTimeout)
	defer cancel()
	subject := s.deadLetterSubject(m.Origin)
	switch stream, err := conn.JetStream.StreamNameBySubject(ctx, subject); {
	case errors.Is(err, jetstream.ErrStreamNotFound):
		_, err = conn.JetStream.CreateStream(ctx, s.deadLetterStream(ctx, conn, m.Origin))
		if err != nil {
			return fmt.Errorf("create a stream for subject %q: %w", subject, conn.Explain(err))
		}
	case err != nil:
		return fmt.Errorf("find the stream of subject %q: %w", subject, conn.Explain(err))
	case stream == m.Origin:
		return fmt.Errorf("subject %q leads back into stream %s: set dead_letter_subject to one outside it", subject, stream)
	}

	own, added := keptHeader(m), deadLetterHeader(m, attempts, cause)
	added.Set(jetstream.MsgIDHeader, s.Consumer+":"+m.Position)
	both := maps.Clone(own)
	maps.Copy(both, added)
	_, err = conn.Store(ctx, &nats.Msg{Subject: subject, Header: both, Data: m.Payload})
	if natsconn.NoRoomForHeaders(err) {
		var sequence uint64
		if sequence, err = conn.Store(ctx, &nats.Msg{Subject: subject, Header: own, Data: m.Payload}); err == nil {
			added.Set(deadPayload, strconv.FormatUint(sequence, 10))
			_, err = conn.Store(ctx, &nats.Msg{Subject: subject, Header: added})
		}
	}
	if err != nil {
		return fmt.Errorf("publish to %q: %w", subject, conn.Explain(err))
	}
	return nil
}

// deadLetterStream describes a stream that is as safe as the source's.
func (s StreamSource) deadLetterStream(ctx context.Context, conn *natsconn.Conn, origin string) jetstream.StreamConfig {
	config := jetstream.StreamConfig{
		Name:     natsconn.NameFor(strings.ToUpper(s.deadLetterSubject(origin))),
		Subjects: []string{s.deadLetterSubject(origin)},
		Storage:  jetstream.FileStorage,
		Discard:  jetstream.DiscardNew,
	}
	if source, err := conn.JetStream.Stream(ctx, origin); err == nil {
		config.Replicas = source.CachedInfo().Config.Replicas
	}
	return config
}

// keptHeader returns the producer's headers that a dead letter keeps. A name
// that the client cannot send would keep the letter from being stored.
func keptHeader(m *Message) nats.Header {
	header := nats.Header{}
	natsconn.SetProducerHeaders(header, m.Headers, m.Payload)
	maps.DeleteFunc(header, func(name string, _ []string) bool {
		return strings.HasPrefix(name, deadPrefix) || !natsconn.ValidHeaderName(name)
	})
	return header
}

func deadLetterHeader(m *Message, attempts int, cause error) nats.Header {
	header := nats.Header{}
	set := func(name, value string) { header.Set(name, natsconn.EncodeValue(value)) }
	set(natsconn.IDHeader, m.ID)
	if m.Key != "" {
		set(natsconn.KeyHeader, m.Key)
	}
	set(deadError, strings.TrimSpace(errorText(cause)))
	set(deadAttempts, strconv.Itoa(attempts))
	set(deadSubject, m.Subject)
	set(deadPosition, m.Position)
	set(deadTime, m.Time.UTC().Format(time.RFC3339Nano))
	return header
}

// deadLetter is a stored dead letter, and the sequences that it occupies.
type deadLetter struct {
	Message
	sequences []uint64
}

// replay writes the dead letters that exist when it starts. It goes straight to
// the sink, since the stream's other consumers have had these messages.
func (s StreamSource) replay(ctx context.Context, r *route, link *natsconn.Link) error {
	conn, err := link.Conn(ctx)
	if err != nil {
		return err
	}
	origin, err := s.findStream(ctx, conn)
	if err != nil {
		return err
	}
	subject := s.deadLetterSubject(origin)
	name, err := conn.JetStream.StreamNameBySubject(ctx, subject)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		r.log.Info("there are no dead letters", "subject", subject)
		return nil
	} else if err != nil {
		return fmt.Errorf("find the stream of subject %q: %w", subject, conn.Explain(err))
	}
	stream, err := conn.JetStream.Stream(ctx, name)
	if err != nil {
		return fmt.Errorf("open stream %s: %w", name, conn.Explain(err))
	}

	var left int
	for next := uint64(1); ctx.Err() == nil; {
		var letters []deadLetter
		if letters, next, err = s.readDeadLetters(ctx, stream, origin, next); err != nil {
			return fmt.Errorf("read dead letters: %w", conn.Explain(err))
		}
		if len(letters) == 0 {
			break
		}
		refused, err := replayBatch(ctx, r, stream, letters)
		if err != nil {
			return err
		}
		left += refused
	}
	if left > 0 {
		return fmt.Errorf("dead letters refused again: %d; they stay on subject %q", left, subject)
	}
	return nil
}

// readDeadLetters returns a batch from sequence next on, and where to go on from.
func (s StreamSource) readDeadLetters(ctx context.Context, stream jetstream.Stream, origin string, next uint64) ([]deadLetter, uint64, error) {
	var letters []deadLetter
	var bytes int64
	for last := stream.CachedInfo().State.LastSeq; len(letters) < s.BatchSize && bytes < s.MaxBytes; {
		raw, err := stream.GetMsg(ctx, next, jetstream.WithGetMsgSubject(s.deadLetterSubject(origin)))
		if errors.Is(err, jetstream.ErrMsgNotFound) || err == nil && raw.Sequence > last {
			break
		} else if err != nil {
			return nil, 0, err
		}
		next = raw.Sequence + 1
		get := func(name string) string { return natsconn.DecodeValue(raw.Header.Get(name)) }
		// Skip a payload's own message, and the letters of others who share the subject.
		if !strings.HasPrefix(raw.Header.Get(jetstream.MsgIDHeader), s.Consumer+":"+origin+":") {
			continue
		}
		sequences := []uint64{raw.Sequence}
		if sequence, err := strconv.ParseUint(get(deadPayload), 10, 64); err == nil {
			payload, err := stream.GetMsg(ctx, sequence)
			if err != nil {
				return nil, 0, fmt.Errorf("the payload of sequence %d: %w", raw.Sequence, err)
			}
			raw.Data, sequences = payload.Data, append(sequences, sequence)
			maps.Copy(raw.Header, payload.Header)
		}
		at, _ := time.Parse(time.RFC3339Nano, get(deadTime))
		m := streamMessage(origin, get(deadPosition), get(deadSubject), raw.Header, raw.Data, at)
		for name := range m.Headers {
			if strings.HasPrefix(name, deadPrefix) {
				delete(m.Headers, name)
			}
		}
		letters, bytes = append(letters, deadLetter{m, sequences}), bytes+int64(len(raw.Data))
	}
	return letters, next, nil
}

// replayBatch gives each letter one try, and returns how many were refused.
func replayBatch(ctx context.Context, r *route, stream jetstream.Stream, letters []deadLetter) (refused int, err error) {
	for len(letters) > 0 {
		batch := make([]Message, len(letters))
		for i, letter := range letters {
			batch[i] = letter.Message
		}
		outcomes := make([]error, len(batch))
		r.writeRest(ctx, r.recrypt(ctx, batch, outcomes), outcomes)
		var untried []deadLetter
		var down error
		for i, outcome := range outcomes {
			switch kindOf(outcome) {
			case stored:
				for _, sequence := range letters[i].sequences {
					if err := stream.DeleteMsg(context.WithoutCancel(ctx), sequence); err != nil {
						return 0, fmt.Errorf("remove a replayed dead letter: %w", err)
					}
				}
				r.health.count(1, 0, 0)
			case skipped:
				untried = append(untried, letters[i])
			case unavailable:
				down = outcome
			default:
				refused++
				r.log.Warn("dead letter refused again", "id", letters[i].ID, "error", errorText(outcome))
			}
		}
		if down != nil {
			return 0, fmt.Errorf("replay stopped, and the remaining dead letters stay: %w", down)
		}
		if len(untried) == len(letters) {
			return refused + len(untried), nil
		}
		letters = untried
	}
	return refused, nil
}
