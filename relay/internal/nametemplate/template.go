// Package nametemplate builds the name of a subject, topic, routing key or
// stream from a message, by a template such as "events.{subject}".
package nametemplate

import (
	"errors"
	"fmt"
	"strings"

	"github.com/postern-outbox/postern/relay"
)

// Template is a parsed template. Its placeholders are {subject}, {origin} (the
// queue or stream), {key}, {id} and {header.NAME}.
type Template struct {
	// pieces alternate: text, placeholder, text, ..., text.
	pieces []string
}

// Parse parses a template. The empty template stands for "{subject}".
func Parse(text string) (Template, error) {
	if text == "" {
		text = "{subject}"
	}
	var t Template
	for {
		literal, rest, open := strings.Cut(text, "{")
		name, rest, closed := strings.Cut(rest, "}")
		if open != closed || strings.Contains(literal, "}") || strings.Contains(name, "{") {
			return Template{}, errors.New("the template's braces do not match")
		}
		t.pieces = append(t.pieces, literal)
		if !open {
			return t, nil
		}
		if _, known := field(&relay.Message{}, name); !known {
			return Template{}, fmt.Errorf("unknown placeholder %q: use {subject}, {origin}, {key}, {id} or {header.NAME}", "{"+name+"}")
		}
		t.pieces, text = append(t.pieces, name), rest
	}
}

func field(m *relay.Message, name string) (value string, known bool) {
	switch name {
	case "subject":
		return m.Subject, true
	case "origin":
		return m.Origin, true
	case "key":
		return m.Key, true
	case "id":
		return m.ID, true
	}
	header, ok := strings.CutPrefix(name, "header.")
	return m.Headers[header], ok && header != ""
}

// Fixed returns the name, if it is the same for every message.
func (t Template) Fixed() (name string, ok bool) {
	if len(t.pieces) != 1 {
		return "", false
	}
	return t.pieces[0], true
}

// Render returns the name for m. It fails if m lacks a value that the template
// uses. The caller checks that the destination allows the name.
func (t Template) Render(m *relay.Message) (string, error) {
	var name string
	for i, piece := range t.pieces {
		if i%2 == 1 {
			value, _ := field(m, piece)
			if value == "" {
				return "", fmt.Errorf("the template uses {%s}, which this message lacks", piece)
			}
			piece = value
		}
		name += piece
	}
	return name, nil
}
