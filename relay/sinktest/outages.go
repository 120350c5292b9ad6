package sinktest

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/postern-outbox/postern/relay"
)

func endedContext(t *trial) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	batch := t.messages("a", "a", "")
	var stored []relay.Message
	for i, err := range t.write(ctx, t.sink, batch) {
		if err == nil {
			stored = append(stored, batch[i])
		} else if is[*relay.RejectedError](err) {
			t.Errorf("an ended context rejected a message: %v", err)
		}
	}
	after := t.messages("b")
	t.mustStore(t.sink, after)
	t.expect(append(stored, after...))
}

// silentDestination ends the context of a write to a server that accepts the
// connection and never answers.
func silentDestination(t *trial) {
	if t.OpenAt == nil {
		return
	}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = listener.Close() }()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			defer func() { _ = conn.Close() }()
			// Late enough for the sink to be waiting for an answer.
			time.AfterFunc(100*time.Millisecond, cancel)
		}
	}()
	sink, batch := t.own(t.OpenAt(t.T, listener.Addr().String())), t.messages("a", "a", "")
	done := make(chan []error, 1)
	go func() { done <- sink.Write(ctx, batch) }()
	var outcomes []error
	select {
	case outcomes = <-done:
	case <-ctx.Done():
		select {
		case outcomes = <-done:
		case <-time.After(9 * time.Second):
			t.Fatal("Write goes on after its context has ended")
		}
	}
	if len(outcomes) != len(batch) || slices.ContainsFunc(outcomes, func(err error) bool { return err == nil || is[*relay.RejectedError](err) }) {
		t.Errorf("a silent destination gave the outcomes %v", outcomes)
	}
}

// unwritable wants a fault of the set-up found by Check, and held against no
// message for good.
func unwritable(t *trial) {
	for fault, open := range t.Unwritable {
		sink := t.own(open(t.T))
		if sink.Check(t.Context()) == nil {
			t.Errorf("%s: Check passed, though no write can", fault)
		}
		for i, err := range t.write(t.Context(), sink, t.messages("a", "a", "")) {
			if err == nil || is[*relay.RejectedError](err) {
				t.Errorf("%s: message %d got %T (%v), want it left to be tried again", fault, i, err, err)
			}
		}
	}
	t.expect(nil)
}

// full retries refused messages, from two sinks as two relays would. A server
// may remember a message that it refused, and answer its retry as a repeat.
func full(t *trial) {
	if t.Fill == nil {
		return
	}
	all := t.messages("a")
	t.mustStore(t.sink, all)
	makeRoom := sync.OnceFunc(t.Fill(t.T))
	defer makeRoom()
	batch := t.messages("a", "a", "b", "")
	for try, sink := range []relay.Sink{t.sink, t.sink, t.own(t.Open(t.T))} {
		for i, err := range t.write(t.Context(), sink, batch) {
			if err == nil || is[*relay.RejectedError](err) {
				t.Fatalf("on try %d at a full destination, message %d got %T (%v), want it left to be tried again", try+1, i, err, err)
			}
		}
	}
	makeRoom()
	t.storeEventually(t.sink, batch)
	if t.Deduplicates {
		t.mustStore(t.own(t.Open(t.T)), batch)
	}
	t.expect(append(all, batch...))
}

// restart takes the destination from under a connected sink, and opens another
// while it is down.
func restart(t *trial) {
	all := t.messages("a", "")
	t.mustStore(t.sink, all)
	t.Stop(t.T)
	sinks := []relay.Sink{t.sink, t.own(t.Open(t.T))}
	batches := [][]relay.Message{t.messages("a", "a", ""), t.messages("b", "b", "")}
	for n, sink := range sinks {
		for i, err := range t.write(t.Context(), sink, batches[n]) {
			if !is[*relay.UnavailableError](err) && (i != 1 || !errors.Is(err, relay.ErrSkipped)) {
				t.Errorf("message %d got %v while the destination was down, want Unavailable", i, err)
			}
		}
		if sink.Check(t.Context()) == nil {
			t.Error("Check passed while the destination was down")
		}
	}
	t.Start(t.T)
	for n, sink := range sinks {
		t.storeEventually(sink, batches[n])
		all = append(all, batches[n]...)
	}
	t.expect(all)
}

// storeEventually probes as a paused route does.
func (t *trial) storeEventually(sink relay.Sink, batch []relay.Message) {
	for deadline := time.Now().Add(patience); len(batch) > 0; time.Sleep(50 * time.Millisecond) {
		var left []relay.Message
		for i, err := range t.write(t.Context(), sink, batch) {
			if err == nil {
				continue
			}
			if is[*relay.RejectedError](err) || time.Now().After(deadline) {
				t.Fatalf("the sink did not recover: %v", err)
			}
			left = append(left, batch[i])
		}
		batch = left
	}
}
