package store

import (
	"bytes"
	"errors"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// This file writes parameters and reads results in PostgreSQL's text format.

func intParam(n int64) []byte { return strconv.AppendInt(nil, n, 10) }

func boolParam(b bool) []byte { return strconv.AppendBool(nil, b) }

func arrayParam[T any](items []T, appendItem func([]byte, T) []byte) []byte {
	out := append(make([]byte, 0, 2+8*len(items)), '{')
	for i, item := range items {
		if i > 0 {
			out = append(out, ',')
		}
		out = appendItem(out, item)
	}
	return append(out, '}')
}

func intsParam(items []int64) []byte { return arrayParam(items, appendInt) }

func appendInt(out []byte, n int64) []byte { return strconv.AppendInt(out, n, 10) }

// appendText writes an array element. The empty string stands for null.
func appendText(out []byte, text string) []byte {
	if text == "" {
		return append(out, "NULL"...)
	}
	out = append(out, '"')
	for _, c := range []byte(text) {
		if c == '"' || c == '\\' {
			out = append(out, '\\')
		}
		out = append(out, c)
	}
	return append(out, '"')
}

// fields reads one row from left to right, and remembers the first error.
type fields struct {
	values [][]byte
	err    error
}

func firstRow(rows *pgconn.ResultReader) *fields {
	if !rows.NextRow() {
		return &fields{err: errors.New("the database returned no row")}
	}
	return &fields{values: rows.Values()}
}

func (f *fields) next() []byte {
	if len(f.values) == 0 {
		if f.err == nil {
			f.err = errors.New("the database returned too few columns")
		}
		return nil
	}
	value := f.values[0]
	f.values = f.values[1:]
	return value
}

func (f *fields) text() string { return string(f.next()) }

func (f *fields) bool() bool { return string(f.next()) == "t" }

func (f *fields) int() int64 { return f.parse(f.next()) }

func (f *fields) parse(digits []byte) int64 {
	n, err := strconv.ParseInt(string(digits), 10, 64)
	if f.err == nil {
		f.err = err
	}
	return n
}

// list parses numbers that are separated by commas.
func (f *fields) list(text []byte) []int64 {
	if len(text) == 0 {
		return nil
	}
	numbers := make([]int64, 0, bytes.Count(text, []byte(","))+1)
	for digits := range bytes.SplitSeq(text, []byte(",")) {
		numbers = append(numbers, f.parse(digits))
	}
	return numbers
}

func (f *fields) ints() []int64 { return f.list(bytes.Trim(f.next(), "{}")) }

// moment reads microseconds from now as a local time, and null as the zero time.
func (f *fields) moment() time.Time {
	value := f.next()
	if value == nil {
		return time.Time{}
	}
	return fromNow(f.parse(value))
}

func fromNow(microseconds int64) time.Time {
	const farEnough = int64(24 * time.Hour / time.Microsecond)
	return time.Now().Add(time.Duration(min(microseconds, farEnough)) * time.Microsecond)
}
