//go:build linux

package main

import (
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"time"

	"github.com/postern-outbox/postern/outbox"
)

// The queues are named after what reads them.
const (
	singleQueue = "single"
	batchQueue  = "batch"
	relayQueue  = "relay"
)

var queues = []string{singleQueue, batchQueue, relayQueue}

const (
	// lease is short so that hundreds of faults fit in minutes.
	lease           = 2 * time.Second
	shutdownTimeout = 3 * time.Second
)

// script is a payload's first byte, and tells the handler what to do.
type script = byte

const (
	succeed script = iota
	failOnce
	failTwice
	failAlways
	reject
	// linger takes long enough for the harness to freeze the process in mid-call.
	linger
)

func doomed(s script) bool { return s == failAlways || s == reject }

func randomMessage(rng *rand.Rand) outbox.Message {
	m := outbox.Message{Queue: queues[rng.IntN(len(queues))], Payload: make([]byte, 32+rng.IntN(224))}
	for i := range m.Payload {
		m.Payload[i] = byte(rng.Uint32())
	}
	// All publishers share the keys, so their transactions interleave within a key.
	switch n := rng.IntN(10); {
	case n < 2:
		m.Key = fmt.Sprint("hot-", rng.IntN(8))
	case n < 7:
		m.Key = fmt.Sprint("key-", rng.IntN(1000))
	}
	switch n := rng.IntN(10_000); {
	case n < 3:
		m.Payload[0] = reject
	case n < 5:
		m.Payload[0] = failAlways
	case n < 25:
		m.Payload[0] = failTwice
	case n < 100:
		m.Payload[0] = failOnce
	default:
		m.Payload[0] = succeed
	}
	if m.Queue == relayQueue && doomed(m.Payload[0]) {
		m.Subject = "no..such.subject" // NATS cannot carry it
	}
	return m
}

func checksum(queue, key string, payload []byte) uint32 {
	return crc32.Update(crc32.ChecksumIEEE([]byte(queue+"\x00"+key+"\x00")), crc32.IEEETable, payload)
}
