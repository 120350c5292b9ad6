// Package jsonfield finds a field of a JSON document by a path such as
// "order.id". It never rewrites a value: a number keeps its digits.
package jsonfield

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"
)

// Path names a field. Names match exactly, case included.
type Path struct {
	// Name lists the members that lead to the field, joined by dots.
	Name string
	// DottedNames prefers a member that is itself called "order.id" to the "id"
	// inside "order".
	DottedNames bool
	// Unambiguous makes it an error, [ErrAmbiguous], for a member on the path to
	// have two values. Otherwise the last counts.
	Unambiguous bool
}

// ErrAmbiguous says that an object has a member twice, with different values.
var ErrAmbiguous = errors.New("found the member twice, with different values")

// Value is a JSON value as the document spells it.
type Value []byte

// Find returns the field's value. Its error says what the document has instead.
func (p Path) Find(document []byte) (Value, error) {
	var members map[string]json.RawMessage
	if json.Unmarshal(document, &members) != nil || members == nil {
		return nil, errors.New("found no JSON object to look in")
	}
	first, rest, nested := strings.Cut(p.Name, ".")
	if p.DottedNames && members[p.Name] != nil {
		first, nested = p.Name, false
	}
	switch value := members[first]; {
	case value == nil:
		names := slices.Sorted(maps.Keys(members))
		return nil, fmt.Errorf("found %.40q", names[:min(len(names), 12)])
	case p.Unambiguous && hasOtherValue(document, first, value):
		return nil, ErrAmbiguous
	case nested:
		p.Name = rest
		return p.Find(value)
	default:
		return Value(value), nil
	}
}

// hasOtherValue reports whether a valid object gives name a value besides this one.
func hasOtherValue(object []byte, name string, value []byte) bool {
	if bytes.IndexByte(object, '\\') < 0 && bytes.Count(object, []byte(`"`+name+`"`)) == 1 {
		return false
	}
	decoder := json.NewDecoder(bytes.NewReader(object))
	var member json.RawMessage
	for _, err := decoder.Token(); err == nil && decoder.More(); {
		found, _ := decoder.Token()
		if err = decoder.Decode(&member); found == name && !bytes.Equal(member, value) {
			return true
		}
	}
	return false
}

// Text returns a string's text or a number's digits, and "" for any other value.
func (v Value) Text() string {
	if len(v) > 0 && (v[0] == '-' || '0' <= v[0] && v[0] <= '9') {
		return string(v)
	}
	var text string
	if json.Unmarshal(v, &text) != nil {
		return ""
	}
	return text
}

// Damaged reports whether [Value.Text] puts U+FFFD in place of something else:
// half a surrogate pair, or a byte that is not UTF-8. Different strings then
// have the same text.
func (v Value) Damaged() bool {
	if !utf8.Valid(v) {
		return true
	}
	if !bytes.Contains(v, []byte(`\u`)) {
		return false
	}
	withoutGenuine := strings.NewReplacer("\ufffd", " ", `\ufffd`, `\u0020`).Replace(strings.ToLower(string(v)))
	return strings.ContainsRune(Value(withoutGenuine).Text(), utf8.RuneError)
}
