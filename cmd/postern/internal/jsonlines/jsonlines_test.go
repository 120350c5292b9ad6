package jsonlines_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/postern-outbox/postern/cmd/postern/internal/jsonlines"
)

const limit = 100

func read(r io.Reader) (values []string, err error) {
	for line, err := range jsonlines.Read(r, limit) {
		if err != nil {
			return values, err
		}
		values = append(values, string(line.Value))
	}
	return values, nil
}

func TestEveryWayToSaveGivesTheSameValues(t *testing.T) {
	want := []string{`{"n": 12345678901234567890, "n": "é😀\u0000"}`, `[]`, `"` + strings.Repeat("x", limit-2) + `"`}
	clean := strings.Join(want, "\n") + "\n"
	utf16 := func(order unicode.Endianness, mark unicode.BOMPolicy) string {
		encoded, err := unicode.UTF16(order, mark).NewEncoder().String(strings.ReplaceAll(clean, "\n", "\r\n"))
		require.NoError(t, err)
		return encoded
	}
	for name, input := range map[string]string{
		"clean":            clean,
		"no last newline":  strings.TrimSpace(clean),
		"CRLF":             strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":               strings.ReplaceAll(clean, "\n", "\r"),
		"blank lines":      "\n" + strings.ReplaceAll(clean, "\n", " \n\t\n"),
		"marks":            "\ufeff" + strings.ReplaceAll(clean, "\n", "\n\ufeff"),
		"Ctrl-Z":           clean + "\x1a",
		"UTF-16LE":         utf16(unicode.LittleEndian, unicode.UseBOM),
		"UTF-16BE":         utf16(unicode.BigEndian, unicode.UseBOM),
		"UTF-16LE no mark": utf16(unicode.LittleEndian, unicode.IgnoreBOM),
		"UTF-16BE no mark": utf16(unicode.BigEndian, unicode.IgnoreBOM),
	} {
		for _, r := range []io.Reader{strings.NewReader(input), iotest.OneByteReader(strings.NewReader(input))} {
			got, err := read(r)
			require.NoError(t, err, name)
			require.Equal(t, want, got, name)
		}
	}
}

func TestBadInputIsNamed(t *testing.T) {
	for input, want := range map[string]string{
		"{}\r\n\r\n{\"a\":nope}\r\n":          "line 3 is not JSON",
		"{}\n{} {}":                           "line 2 is not JSON",
		"[\n{},\n{}\n]":                       "jq -c",
		"{}\n\"caf\xe9\"":                     "line 2 is not UTF-8",
		"\xff\xfe\"\x00\x3d\xd8\"\x00":        "line 1 has a broken UTF-16 character",
		"\x1f\x8b\x08\x00":                    "gunzip",
		"\xff\xfe\x00\x00{\x00\x00\x00":       "UTF-32",
		"1\n" + strings.Repeat("1", limit+1):  "line 2 is longer than 100",
		"1\n" + strings.Repeat("1", 1000_000): "line 2 is longer than 100",
	} {
		_, err := read(strings.NewReader(input))
		require.ErrorContains(t, err, want)
	}
}

func TestFailedReadIsNotAShortLine(t *testing.T) {
	broken := errors.New("broken")
	values, err := read(io.MultiReader(strings.NewReader("1234\n56"), iotest.ErrReader(broken)))
	require.ErrorIs(t, err, broken)
	require.NotContains(t, values, "56")
}

func TestField(t *testing.T) {
	line := jsonlines.Line{Number: 7, Value: []byte(`{"s":"\u00e9", "n": 12345678901234567890, "a.b":"flat", "a":{"b":"deep","c":-1}, "nil":null, "empty":""}`)}
	for name, want := range map[string]string{"s": "é", "n": "12345678901234567890", "a.b": "flat", "a.c": "-1"} {
		got, err := line.Field(name)
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	for _, name := range []string{"S", "a", "a.x", "s.x", "nil", "nil.x", "empty"} {
		_, err := line.Field(name)
		require.ErrorContains(t, err, "line 7", name)
	}
}

func FuzzRead(f *testing.F) {
	for _, seed := range []string{"", "{\"k\":1}\r\n[]\r", "\xff\xfe1\x00\n", "\ufeff\n{\"k\":{\"k\":\"v\"}}", "\r\r\n\x1a"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		whole, wholeErr := read(bytes.NewReader(input))
		trickled, trickledErr := read(iotest.OneByteReader(bytes.NewReader(input)))
		require.Equal(t, whole, trickled)
		require.Equal(t, wholeErr, trickledErr)
		for _, value := range whole {
			require.True(t, json.Valid([]byte(value)))
			require.LessOrEqual(t, len(value), limit)
			if key, err := (jsonlines.Line{Value: []byte(value)}).Field("k.k"); err == nil {
				require.NotEmpty(t, key)
			}
		}
	})
}
