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
	stored []relay.Message
}

func (s *memory) Write(ctx context.Context, batch []relay.Message) []error {
	down := s.Check(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	outcomes, blocked, before := make([]error, len(batch)), map[string]bool{}, len(s.stored)
	for i, m := range batch {
		switch {
		case down != nil && s.flaw == "blames the message":
			outcomes[i] = relay.Reject(down)
		case down != nil:
			outcomes[i] = relay.Unavailable(down)
		case blocked[m.Key] && s.flaw != "overtakes":
			outcomes[i] = relay.ErrSkipped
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
	if s.down {
		return errors.New("down")
	}
	return nil
}

func (s *memory) Close() error { return nil }

func TestMemorySink(t *testing.T) {
	sink := &memory{flaw: os.Getenv(flawVariable)}
	sinktest.Run(t, sinktest.Destination{
		Open:  func(*testing.T) relay.Sink { return sink },
		Read:  func(*testing.T) []relay.Message { return sink.stored },
		Stop:  func(*testing.T) { sink.down = true },
		Start: func(*testing.T) { sink.down = false },
		Spoil: func(m *relay.Message) { m.Subject = "" },
	})
}

func TestFlawsAreCaught(t *testing.T) {
	for flaw, clause := range map[string]string{
		"trims": "Bytes", "reorders": "Order", "forgets": "Concurrency", "overtakes": "Rejection", "blames the message": "Restart",
	} {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestMemorySink$")
		child.Env = append(os.Environ(), flawVariable+"="+flaw)
		output, _ := child.CombinedOutput()
		assert.Contains(t, string(output), "--- FAIL: TestMemorySink/"+clause, flaw)
	}
}
