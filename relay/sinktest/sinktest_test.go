package sinktest_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"os/exec"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/sinktest"
)

const flawVariable = "POSTERN_TEST_SINK_FLAW"

// memory is the smallest sink that keeps the contract, unless it is given a flaw.
type memory struct {
	flaw   string
	mu     sync.Mutex
	down   bool
	full   bool
	denied bool
	// seen holds the ids that were refused for lack of room.
	seen   map[string]bool
	stored []relay.Message
}

func (s *memory) Write(ctx context.Context, batch []relay.Message) []error {
	down := s.Check(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	outcomes, blocked, before := make([]error, len(batch)), map[string]bool{}, len(s.stored)
	for i, m := range batch {
		switch {
		case down != nil && s.flaw == "rejects in an outage":
			outcomes[i] = relay.Reject(down)
		case down != nil:
			outcomes[i] = relay.Unavailable(down)
		case blocked[m.Key] && s.flaw != "overtakes":
			outcomes[i] = relay.ErrSkipped
		case s.denied:
			outcomes[i] = errors.New("denied")
		case s.seen[m.ID] && s.flaw == "takes a retry for a repeat":
		case s.full:
			outcomes[i], s.seen[m.ID] = relay.Unavailable(errors.New("full")), true
		case m.Subject == "forbidden" && s.flaw == "pauses for one message":
			outcomes[i], blocked[m.Key] = relay.Unavailable(errors.New("forbidden")), m.Key != ""
		case m.Subject == "forbidden":
			outcomes[i], blocked[m.Key] = errors.New("forbidden"), m.Key != ""
		case s.flaw == "drops the position":
			m.Position = ""
			s.stored = append(s.stored, m)
		case m.Subject == "":
			outcomes[i], blocked[m.Key] = relay.Reject(errors.New("no subject")), m.Key != ""
		case s.flaw == "trims":
			m.Payload = bytes.TrimSpace(m.Payload)
			s.stored = append(s.stored, m)
		case s.flaw != "forgets" || i != 7:
			s.stored = append(s.stored, m)
		}
	}
	if s.flaw == "reorders" {
		slices.Reverse(s.stored[before:])
	}
	return outcomes
}

func (s *memory) Check(context.Context) error {
	if s.down || s.denied && s.flaw != "only connects" {
		return errors.New("down")
	}
	return nil
}

func (s *memory) Close() error { return nil }

func TestMemorySink(t *testing.T) {
	sink := &memory{flaw: os.Getenv(flawVariable), seen: map[string]bool{}}
	sinktest.Run(t, sinktest.Destination{
		Open:   func(*testing.T) relay.Sink { return sink },
		Read:   func(*testing.T) []relay.Message { return sink.stored },
		Stop:   func(*testing.T) { sink.down = true },
		Start:  func(*testing.T) { sink.down = false },
		Spoil:  func(m *relay.Message) { m.Subject = "" },
		Refuse: func(m *relay.Message) { m.Subject = "forbidden" },
		Fill: func(*testing.T) func() {
			sink.full = true
			return func() { sink.full = false }
		},
		Unwritable: map[string]func(*testing.T) relay.Sink{
			"denied": func(*testing.T) relay.Sink { return &memory{flaw: sink.flaw, denied: true} },
		},
		TellsApart: true,
	})
}

func TestFlawsAreCaught(t *testing.T) {
	for flaw, clause := range map[string]string{
		"trims": "Bytes", "reorders": "Order", "forgets": "Concurrency", "overtakes": "Rejection", "rejects in an outage": "Restart",
		"pauses for one message": "Refusal", "drops the position": "SharedID", "only connects": "Unwritable", "takes a retry for a repeat": "Full",
	} {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestMemorySink$")
		child.Env = append(os.Environ(), flawVariable+"="+flaw)
		output, _ := child.CombinedOutput()
		assert.Contains(t, string(output), "--- FAIL: TestMemorySink/"+clause, flaw)
	}
}
