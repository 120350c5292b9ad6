package natssink

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/postern-outbox/postern/internal/natsconn"
	"github.com/postern-outbox/postern/relay"
)

// These outcomes may be the message's fault or the destination's.
// [write.diagnose] finds out which.
var (
	errNoResponder = errors.New("no stream answers")
	errSilence     = errors.New("JetStream did not acknowledge in time")
	errOtherStream = errors.New("the subject belongs to another stream")
)

// readReply returns the outcome that a reply stands for. A plain subscriber to
// the same subject may answer too, and is not heeded.
func readReply(reply *nats.Msg) (outcome error, fromJetStream bool) {
	// The usual form of a success, recognised without the cost of decoding it.
	if bytes.HasPrefix(reply.Data, []byte(`{"stream":"`)) && bytes.Contains(reply.Data, []byte(`"seq":`)) &&
		!bytes.Contains(reply.Data, []byte(`"error"`)) {
		return nil, true
	}
	if len(reply.Data) == 0 {
		return errNoResponder, reply.Header.Get("Status") == "503"
	}
	var ack struct {
		jetstream.PubAck
		Error *jetstream.APIError `json:"error"`
	}
	if json.Unmarshal(reply.Data, &ack) != nil {
		return nil, false
	}
	if ack.Error == nil {
		return nil, natsconn.ProvesStored(ack.PubAck)
	}
	code, text := ack.Error.ErrorCode, ack.Error.Description
	err := fmt.Errorf("stream %s refused the message: %s", ack.Stream, text)
	switch {
	case code == natsconn.CodeTooLarge, code == natsconn.CodeHeaderTooLarge, code == natsconn.CodeStoreFailed && strings.Contains(text, "too large"):
		return relay.Reject(err), true
	case code == natsconn.CodeStoreFailed && strings.Contains(text, "per subject"):
		return err, true
	case code == natsconn.CodeOtherStream:
		return errOtherStream, true
	}
	return relay.Unavailable(err), code != 0
}

// diagnose asks JetStream about the subjects that no stream answered for. If a
// stream takes the subject, that stream is down, and the route must wait. If
// none does, the message has failed, and must not hold up the others.
func (w *write) diagnose(ctx context.Context) {
	var verdicts map[string]error
	for i, outcome := range w.outcomes {
		if outcome != errNoResponder && outcome != errSilence && outcome != errOtherStream { //nolint:errorlint // Wrapped, they are settled.
			continue
		}
		if verdicts == nil {
			verdicts = map[string]error{}
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, natsconn.RequestTimeout)
			defer cancel()
			go func() { // Ends with ctx.
				select {
				case <-w.box.conn.Lost():
					cancel()
				case <-ctx.Done():
				}
			}()
			w.sink.forgetStreams()
		}
		subject := w.subjectOf(i)
		if verdicts[subject] == nil {
			verdicts[subject] = w.verdict(ctx, subject, outcome)
		}
		w.outcomes[i] = verdicts[subject]
	}
}

func (w *write) verdict(ctx context.Context, subject string, symptom error) error {
	conn, wanted := w.box.conn, w.sink.config.Stream
	stream, err := conn.JetStream.StreamNameBySubject(ctx, subject)
	switch {
	case conn.IsClosed():
		return relay.Unavailable(conn.LostError())
	case conn.Denied("$JS.API.STREAM.NAMES", w.began):
		return fmt.Errorf("subject %q: %w", subject, symptom)
	case err == nil && (wanted == "" || wanted == stream):
		return relay.Unavailable(fmt.Errorf("stream %s: %w", stream, symptom))
	case err != nil && !errors.Is(err, jetstream.ErrStreamNotFound):
		return relay.Unavailable(fmt.Errorf("%w, and asking JetStream why failed: %w", symptom, conn.Explain(err)))
	}
	if err := w.sink.Check(ctx); err != nil {
		return err
	}
	if stream != "" {
		return fmt.Errorf("subject %q belongs to stream %s, not to %s", subject, stream, wanted)
	}
	return fmt.Errorf("no stream takes subject %q: add it to a stream's subjects, or set the sink's subject template", subject)
}

// forgetStreams makes the next write create its stream again, in case it was deleted.
func (s *Sink) forgetStreams() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.created)
}
