package store

import (
	"context"
	"time"
)

// statements are the calls into migrations/sql, which says what each locks and reads.
type statements struct {
	peek, claim, claimLone, fetch, ack, ackOrAbort, giveBack, renew, end, backlog string
}

const (
	// A claim or a return takes the queue's turn, whatever the server's default isolation.
	beginSQL  = `BEGIN ISOLATION LEVEL READ COMMITTED`
	commitSQL = `COMMIT`
)

// Queue is one subscriber's access to one queue. Claim and Peek move its cursor
// and belong to one goroutine. The other methods are safe for concurrent use.
type Queue struct {
	db   *DB
	name []byte
	sql  statements

	rows     []Row
	cursor   cursor
	loneOdds loneOdds
	rewindAt time.Time
	// A rewind may take several claims to get back to rewoundFrom, which is zero otherwise.
	rewoundFrom int64
	rewindCost  time.Duration
}

// Open does not connect. Close the queue when done.
func (db *DB) Open(queue string) (*Queue, error) {
	if err := db.retain(); err != nil {
		return nil, err
	}
	render := db.schema.Render
	return &Queue{db: db, name: []byte(queue), cursor: newCursor(), sql: statements{
		peek:       render(`SELECT * FROM @schema@._peek($1, $2)`),
		claim:      render(`SELECT * FROM @schema@._claim($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)`),
		claimLone:  render(`SELECT * FROM @schema@._claim_lone($1, $2, $3, $4, $5)`),
		fetch:      render(`SELECT * FROM @schema@._read_lease($1, $2)`),
		ack:        render(`SELECT ARRAY(SELECT * FROM @schema@._ack($1, $2, $3, $4))`),
		ackOrAbort: render(`SELECT FROM @schema@._ack_or_abort(convert_from($1::bytea, 'UTF8'), $2::bigint, $3::bigint)`),
		giveBack:   render(`SELECT moved IS NULL, moved, locked FROM @schema@._return($1, $2, $3, $4, $5, $6)`),
		renew:      render(`SELECT ARRAY(SELECT * FROM @schema@._renew($1, $2, $3))`),
		end:        render(`SELECT FROM @schema@._end_leases($1, $2)`),
		backlog:    render(`SELECT * FROM @schema@._has_backlog($1)`),
	}}, nil
}

// Close gives up the queue's share of the reserve connections.
func (q *Queue) Close(ctx context.Context) { q.db.release(ctx) }

// AckInTransaction is the statement that deletes one message in its handler's
// transaction. Its parameters are the queue, the seq and the lease's token. The queue
// is a []byte, which the encoding of the handler's session cannot change.
func (q *Queue) AckInTransaction() string { return q.sql.ackOrAbort }
