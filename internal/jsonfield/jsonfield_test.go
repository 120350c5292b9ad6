package jsonfield_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/internal/jsonfield"
)

const document = `{"s":"\u00e9", "n": 12345678901234567890.10, "a.b":"flat", "a":{"b":"deep","c.d":-1}, "nil":null, "yes":true}`

func TestFind(t *testing.T) {
	for path, want := range map[jsonfield.Path]string{
		{Name: "s"}:                        "é",
		{Name: "n"}:                        "12345678901234567890.10",
		{Name: "a.b"}:                      "deep",
		{Name: "a.b", DottedNames: true}:   "flat",
		{Name: "a.c.d", DottedNames: true}: "-1",
		{Name: "a"}:                        "",
		{Name: "nil"}:                      "",
		{Name: "yes"}:                      "",
	} {
		value, err := path.Find([]byte(document))
		require.NoError(t, err, path)
		assert.Equal(t, want, value.Text(), path)
	}
}

func TestAMissingFieldSaysWhatIsThere(t *testing.T) {
	for name, want := range map[string]string{
		"S":     `found ["a" "a.b" "n" "nil" "s" "yes"]`,
		"a.c.d": `found ["b" "c.d"]`,
		"s.x":   "found no JSON object to look in",
		"nil.x": "found no JSON object to look in",
	} {
		_, err := jsonfield.Path{Name: name}.Find([]byte(document))
		assert.EqualError(t, err, want, name)
	}
}

func TestAMemberWithTwoValues(t *testing.T) {
	for document, ambiguous := range map[string]bool{
		`{"a":{"b":1,"b":2}}`:                     true,
		`{"a":{"b":1,"\u0062":2}}`:                true,
		`{"a":{"b":1},"a":{"b":2}}`:               true,
		`{"a":{"b":2, "b": 2}}`:                   false,
		`{"x":1,"x":"a","a":{"B":{"b":1},"b":2}}`: false,
	} {
		last, err := jsonfield.Path{Name: "a.b"}.Find([]byte(document))
		require.NoError(t, err)
		assert.Equal(t, "2", last.Text())
		if _, err = (jsonfield.Path{Name: "a.b", Unambiguous: true}).Find([]byte(document)); ambiguous {
			assert.ErrorIs(t, err, jsonfield.ErrAmbiguous, document)
		} else {
			assert.NoError(t, err, document)
		}
	}
}

func TestDamaged(t *testing.T) {
	for _, value := range []string{`"a\ud83d"`, `"\uDE00\uD83D"`, `"\ufffd\ud83dx"`, "\"\xff\""} {
		assert.True(t, jsonfield.Value(value).Damaged(), value)
	}
	for _, value := range []string{`"\ud83d\uDE00"`, `"\uFFFD"`, "\"\ufffd\\u00e9\"", `"\\ud83d\\ufffd"`, `1`} {
		assert.False(t, jsonfield.Value(value).Damaged(), value)
	}
}
