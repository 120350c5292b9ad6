// Package jsonlines reads JSON Lines as people save them: in UTF-8 or UTF-16,
// with or without a byte order mark, with any line ending and with blank lines.
// A value's own bytes are never changed.
package jsonlines

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/postern-outbox/postern/internal/jsonfield"
)

// Line is one JSON value, in UTF-8, without the space around it.
type Line struct {
	// Number counts from 1, blank lines included, as an editor does.
	Number int
	// Value belongs to the receiver.
	Value []byte
}

// Read yields the lines of r, holding one in memory at a time. It ends after
// the first error, which names the line. maxBytes is the longest line.
func Read(r io.Reader, maxBytes int) iter.Seq2[Line, error] {
	return func(yield func(Line, error) bool) {
		text, utf16, err := decode(r)
		if err != nil {
			yield(Line{}, err)
			return
		}
		scanner := bufio.NewScanner(text)
		scanner.Buffer(make([]byte, 64<<10), maxBytes+len(bom+"\r\n"))
		scanner.Split(splitLines())
		tooLong := func(number int) error {
			return fmt.Errorf("line %d is longer than %d bytes, the limit for a payload", number, maxBytes)
		}
		number := 0
		for scanner.Scan() {
			number++
			// Files that were joined have marks in the middle, and DOS tools end one with Ctrl-Z.
			value := bytes.Trim(scanner.Bytes(), " \t\x1a"+bom)
			if len(value) == 0 {
				continue
			}
			err := scanner.Err() // a failed read yields half a line first
			switch {
			case err != nil:
			case len(value) > maxBytes:
				err = tooLong(number)
			case utf16 && bytes.ContainsRune(value, utf8.RuneError): // what the decoder makes of damage
				err = fmt.Errorf("line %d has a broken UTF-16 character, or U+FFFD: mend it, or save the file as UTF-8", number)
			default:
				err = check(number, value)
			}
			if err != nil {
				yield(Line{}, err)
				return
			}
			if !yield(Line{Number: number, Value: bytes.Clone(value)}, nil) {
				return
			}
		}
		if err := scanner.Err(); errors.Is(err, bufio.ErrTooLong) {
			yield(Line{}, tooLong(number+1))
		} else if err != nil {
			yield(Line{}, err)
		}
	}
}

const bom = "\ufeff"

// decode leaves byte order marks to the library. That cannot tell UTF-16 without
// a mark, as iconv -t UTF-16LE writes it; since JSON starts with ASCII, a zero
// byte does.
func decode(r io.Reader) (text io.Reader, utf16 bool, err error) {
	buffered := bufio.NewReader(r)
	peeked, err := buffered.Peek(4)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, false, err
	}
	unmarked := encoding.Nop
	switch start := string(peeked); {
	case len(start) < 2:
		return buffered, false, nil
	case strings.HasPrefix(start, "\x1f\x8b"):
		return nil, false, errors.New("the input is compressed with gzip: pipe it through gunzip")
	case strings.HasPrefix(start, "\x00\x00") || strings.HasSuffix(start, "\x00\x00"):
		return nil, false, errors.New("the input is binary or UTF-32: save it as UTF-8")
	case start[1] == 0:
		unmarked = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	case start[0] == 0:
		unmarked = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	case start[0] < 0xfe: // No UTF-16 mark either.
		return buffered, false, nil
	}
	return transform.NewReader(buffered, unicode.BOMOverride(unmarked.NewDecoder())), true, nil
}

// splitLines ends a line at LF, CR LF or CR. It remembers how far it has
// looked, so a long line that trickles in is searched once.
func splitLines() bufio.SplitFunc {
	searched := 0
	return func(data []byte, atEOF bool) (advance int, line []byte, err error) {
		end := len(data)
		if i := bytes.IndexAny(data[searched:], "\r\n"); i >= 0 {
			end = searched + i
		}
		if rest := data[end:]; len(data) == 0 || !atEOF && (len(rest) == 0 || string(rest) == "\r") {
			searched = end
			return 0, nil, nil
		}
		searched = 0
		if bytes.HasPrefix(data[end:], []byte("\r\n")) {
			return end + 2, data[:end], nil
		}
		return min(end+1, len(data)), data[:end], nil
	}
}

func check(number int, value []byte) error {
	if !utf8.Valid(value) {
		return fmt.Errorf("line %d is not UTF-8: save the file as UTF-8", number)
	}
	if json.Valid(value) {
		return nil
	}
	err := json.Unmarshal(value, new(json.RawMessage))
	if last := value[len(value)-1]; last == '{' || last == '[' || last == ',' {
		return fmt.Errorf("line %d is only part of a JSON value: put one whole value on each line, as jq -c '.' does, or jq -c '.[]' for an array", number)
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("line %d is not JSON: %w, at byte %d", number, err, syntax.Offset)
	}
	return fmt.Errorf("line %d is not JSON: %w", number, err)
}

// Field returns a string field's text, or a number field as it is written. A
// name that the object lacks is tried as a path, such as "customer.id".
func (l Line) Field(name string) (string, error) {
	value, err := jsonfield.Path{Name: name, DottedNames: true}.Find(l.Value)
	if err != nil {
		return "", fmt.Errorf("line %d has no field %q: %w", l.Number, name, err)
	}
	text := value.Text()
	if text == "" {
		return "", fmt.Errorf("line %d: field %q must be a number, or a string that is not empty", l.Number, name)
	}
	return text, nil
}
