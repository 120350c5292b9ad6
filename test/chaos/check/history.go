// Package check judges the record of a fault run against Postern's promises.
//
// It imports only the standard library and knows nothing of leases, cursors or
// tables, so that it cannot share a mistake with the engine.
package check

import "time"

// Moment is a reading of the clock that all processes of a run share, in Unix nanoseconds.
type Moment int64

// At converts a time.
func At(t time.Time) Moment { return Moment(t.UnixNano()) }

// Now reads the clock.
func Now() Moment { return At(time.Now()) }

// History is everything that was observed in a run.
type History struct {
	// Messages holds whatever a publisher tried to publish. A message's id is its
	// index, and within a transaction ids rise in the order of publishing.
	Messages    []Message
	Deliveries  []Delivery
	DeadLetters []DeadLetter
	// Episodes follow one another, and there is at least one.
	Episodes []Episode
	Lease    time.Duration
}

// Message is a publisher's account of a message, and the ledger's.
type Message struct {
	Queue, Key string
	// Sum covers the queue, the key and the payload.
	Sum uint32
	Tx  int64
	// Published is no later than the publish call.
	Published Moment
	// Committed is when the commit was confirmed, or zero if it never was. Such
	// a transaction may have committed all the same: the ledger decides.
	Committed Moment
	InLedger  bool
	// Doomed marks a message that can never succeed, and belongs in the dead letters.
	Doomed bool
}

// Delivery is one handling of a message, or one copy of it in the stream.
type Delivery struct {
	ID  int
	Sum uint32
	// At is the message's own moment. It rises strictly within a call, and along the stream.
	At        Moment
	Succeeded bool

	// Call names the handler call, which lasted from Start to End. It is zero for the stream.
	Call       int64
	Start, End Moment
	// Accepted means that the database stored the outcome. It does so only while
	// the lease exists, so the lease was live throughout the call.
	Accepted bool
}

// DeadLetter is a row of the dead letters at the end of the run.
type DeadLetter struct {
	ID int
	At Moment
}

// Episode is one fault, or several at once, and the recovery that follows.
type Episode struct {
	Faults []string
	// End is when the last of the faults ended.
	End Moment
	// Until is when the run went on. Whatever happened since the previous
	// episode's Until is put down to this one.
	Until Moment
}
