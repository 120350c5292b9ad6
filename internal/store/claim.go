package store

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// The cursor is exact, so rewinding it finds only what was changed by hand, or by
// a crash that undid asynchronous deletes. It happens
// rarely, and takes at most a thousandth of the time.
const (
	rewindEvery = time.Minute
	rewindShare = 1000
)

// Request asks for a lease. The parameters of _claim explain the fields.
type Request struct {
	Token     int64
	Lease     time.Duration
	Count     int
	Bytes     int64
	Scan      int
	Mine      []int64
	Ended     []int64
	Stalled   []string
	Impatient bool
	LookAhead bool
	// Woken means that a notification ended a sleep, so one new message is likely.
	Woken bool
	// Only limits the claim to one source of messages.
	Only Source
}

// Source is where a claim finds messages. The zero value is everywhere.
type Source string

const (
	// NewMessages are those that the scan finds.
	NewMessages Source = "new"
	// ReturnedMessages are the due retries, releases and timers, longest due first.
	ReturnedMessages Source = "returned"
)

// Claimed is a lease, possibly empty, and what the claim saw of the queue. The
// results of _claim explain the flags.
type Claimed struct {
	Rows                            []Row // by seq; the next claim reuses the slice
	More, Blocked, Parking, Waiting bool
	// Lone means that the ended leases were not removed, and must be named again.
	Lone bool
	// Advanced is whether the cursor moved forward.
	Advanced bool
	// NextDue is zero when no timer or retry is pending.
	NextDue time.Time
}

// Row is a leased message.
type Row struct {
	Seq               int64
	CreatedAt         time.Time
	Attempts, Crashes int
	// Contested means that a cancel may be removing the message.
	Contested        bool
	ID, Key, Subject string
	Headers          map[string]string
	Payload          []byte
	// Failures counts those that spent no attempt too. FailingFor and SinceFailure
	// are the ages of the first and the last, and zero if they are not known.
	Failures                 int
	FailingFor, SinceFailure time.Duration
}

// Claim leases messages. After an error the lease may exist all the same, and is
// left to expire.
func (q *Queue) Claim(ctx context.Context, req Request) (Claimed, error) {
	began, next := time.Now(), q.cursor
	rewinding := began.After(q.rewindAt)
	if rewinding {
		next.rewind()
	} else if req.Woken && len(req.Mine) == 0 && q.loneOdds.worthTrying() {
		if claimed, err := q.claimLone(ctx, req); err != nil || claimed.Rows != nil {
			return claimed, err
		}
	}
	from := next.seq

	// The payloads are read after the commit, so that a client that stops reading holds no lock.
	var batch pgconn.Batch
	batch.ExecParams(beginSQL, nil, nil, nil, nil)
	batch.ExecParams(q.sql.claim, [][]byte{
		q.name, next.param(), intParam(req.Token), intParam(req.Lease.Microseconds()), intParam(int64(req.Count)),
		intParam(req.Bytes), intParam(int64(req.Scan)), intsParam(req.Mine), intsParam(req.Ended),
		arrayParam(req.Stalled, appendText), boolParam(req.Impatient), boolParam(req.LookAhead),
	}, nil, nil, nil)
	batch.ExecParams(commitSQL, nil, nil, nil, nil)
	batch.ExecParams(q.sql.fetch, [][]byte{q.name, intParam(req.Token)}, nil, nil, []int16{binaryFormat})

	claimed := Claimed{Rows: q.rows[:0]}
	err := q.db.run(ctx, &batch, func(statement int, rows *pgconn.ResultReader) error {
		switch statement {
		case 1:
			return claimed.read(firstRow(rows), &next)
		case 3:
			for rows.NextRow() {
				row, err := decodeRow(rows.Values())
				if err != nil {
					return err
				}
				v := rows.Values()
				row.Failures = int(binary.BigEndian.Uint32(v[10]))
				if v[11] != nil && v[12] != nil {
					row.FailingFor = time.Duration(binary.BigEndian.Uint64(v[11])) * time.Microsecond
					row.SinceFailure = time.Duration(binary.BigEndian.Uint64(v[12])) * time.Microsecond
				}
				claimed.Rows = append(claimed.Rows, row)
			}
		}
		return nil
	})
	if err != nil {
		return Claimed{}, fmt.Errorf("lease messages: %w", err)
	}
	q.rows = claimed.Rows
	slices.SortFunc(claimed.Rows, func(a, b Row) int { return cmp.Compare(a.Seq, b.Seq) })
	claimed.Advanced = next.seq > from
	if rewinding {
		q.rewoundFrom, q.rewindCost = q.cursor.seq, 0
	}
	if rewinding || q.rewoundFrom > 0 {
		q.rewindCost += time.Since(began)
		q.rewindAt = time.Now().Add(max(rewindEvery, rewindShare*q.rewindCost))
		if next.seq >= q.rewoundFrom || !claimed.More {
			q.rewoundFrom = 0
		}
	}
	q.cursor = next
	return claimed, nil
}

func (c *Claimed) read(f *fields, next *cursor) error {
	c.More, c.Blocked, c.Parking, c.Waiting, c.NextDue = f.bool(), f.bool(), f.bool(), f.bool(), f.moment()
	if restarted := f.bool(); restarted {
		*next = newCursor()
	}
	next.seq = f.int()
	top := f.int()
	snapshot := bytes.Split(f.next(), []byte(":")) // xmin:xmax:running
	if len(snapshot) != 3 {
		return errors.Join(f.err, errors.New("the database returned a malformed snapshot"))
	}
	next.observe(f.parse(snapshot[1]), f.list(snapshot[2]), top, f.int())
	if next.seq > top {
		// Nothing lies ahead, so later scans need not pass the deleted rows there.
		next.seq = max(next.seq, next.aboveTop)
	}
	next.timerAt, next.timerSeq, next.leasesAt, next.keysAt = f.text(), f.int(), f.text(), f.text()
	next.readAt, next.startedAt = f.text(), f.text()
	return f.err
}

const (
	binaryFormat = 1
	// postgresEpoch is the start of the year 2000 in Unix microseconds.
	postgresEpoch = 946_684_800_000_000
)

var errMalformedMessage = errors.New("the database returned a malformed message")

// decodeRow reads the columns of _fetch, in binary format.
func decodeRow(v [][]byte) (Row, error) {
	if len(v) < 10 || len(v[0]) != 8 || len(v[1]) != 8 || len(v[2]) != 4 || len(v[3]) != 4 || len(v[4]) != 1 {
		return Row{}, errMalformedMessage
	}
	row := Row{
		Seq:       int64(binary.BigEndian.Uint64(v[0])),
		CreatedAt: time.UnixMicro(postgresEpoch + int64(binary.BigEndian.Uint64(v[1]))),
		Attempts:  int(binary.BigEndian.Uint32(v[2])),
		Crashes:   int(binary.BigEndian.Uint32(v[3])),
		Contested: v[4][0] != 0,
		ID:        string(v[5]),
		Key:       string(v[6]),
		Subject:   string(v[7]),
		Payload:   bytes.Clone(v[9]),
	}
	if v[8] != nil {
		// Publishing stores only objects of strings. A value that was put there
		// by hand is dropped rather than allowed to stop the queue.
		_ = json.Unmarshal(v[8], &row.Headers)
	}
	return row, nil
}

// Glance is what a poll saw.
type Glance struct {
	// Work is whether a claim could find something.
	Work bool
	// Guarded is whether some subscriber holds the gate, so that publishers notify.
	Guarded bool
	NextDue time.Time
}

// Peek polls the queue with one read-only statement.
func (q *Queue) Peek(ctx context.Context) (Glance, error) {
	var glance Glance
	err := q.query(ctx, q.sql.peek, [][]byte{q.name, q.cursor.param()}, func(f *fields) {
		glance.Work, glance.NextDue, glance.Guarded = f.bool(), f.moment(), f.bool()
	})
	if err != nil {
		return Glance{}, fmt.Errorf("poll for messages: %w", err)
	}
	glance.Work = glance.Work || time.Now().After(q.rewindAt)
	return glance, nil
}

// HasBacklog reports whether anything is left but timers and held keys.
func (q *Queue) HasBacklog(ctx context.Context) (left, paused bool, err error) {
	if err := q.query(ctx, q.sql.backlog, [][]byte{q.name}, func(f *fields) { left, paused = f.bool(), f.bool() }); err != nil {
		return false, false, fmt.Errorf("look for remaining messages: %w", err)
	}
	return left, paused, nil
}

// query runs one statement that returns one row.
func (q *Queue) query(ctx context.Context, sql string, params [][]byte, read func(*fields)) error {
	var batch pgconn.Batch
	batch.ExecParams(sql, params, nil, nil, nil)
	return q.db.run(ctx, &batch, func(_ int, rows *pgconn.ResultReader) error {
		f := firstRow(rows)
		read(f)
		return f.err
	})
}
