// Package jsonfield finds a field of a JSON document by a path such as
// "order.id". It never rewrites a value: a number keeps its digits.
package jsonfield

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Path names a field. Names match exactly, case included.
type Path struct {
	// Name lists the members that lead to the field, joined by dots.
	Name string
	// DottedNames prefers a member that is itself called "order.id" to the "id"
	// inside "order".
	DottedNames bool
}

// Value is a JSON value as the document spells it.
type Value []byte

// Find returns the field's value. Its error says what the document has instead.
// Of two members with one name, the last counts.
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
	case nested:
		p.Name = rest
		return p.Find(value)
	default:
		return Value(value), nil
	}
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
