package nametemplate_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/nametemplate"
)

func render(text string) (string, error) {
	template, err := nametemplate.Parse(text)
	if err != nil {
		return "", err
	}
	return template.Render(&relay.Message{ID: "i", Origin: "o", Subject: "s", Key: "{id}", Headers: map[string]string{"Tenant": "t"}})
}

func TestRender(t *testing.T) {
	for text, want := range map[string]string{"": "s", "fixed": "fixed", "a.{origin}{subject}.{key}.{id}.{header.Tenant}!": "a.os.{id}.i.t!"} {
		got, err := render(text)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for text, want := range map[string]string{"{id": "braces", "a}": "braces", "{{id}}": "braces", "{}": "unknown", "{header.}": "unknown", "{header.Other}": "lacks"} {
		_, err := render(text)
		assert.ErrorContains(t, err, want, text)
	}
}

// What parses has no syntax left in it, and only plain text is a fixed name.
func FuzzParse(f *testing.F) {
	for _, seed := range []string{"", "a", "a.{subject}.{header.H}", "}{", "{{id}"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		template, err := nametemplate.Parse(text)
		if err != nil {
			return
		}
		name, err := template.Render(&relay.Message{ID: "i", Origin: "o", Subject: "s", Key: "k", Headers: map[string]string{"H": "h"}})
		_, fixed := template.Fixed()
		require.NotRegexp(t, "[{}]", name)
		require.Equal(t, err == nil && name == text, fixed)
	})
}
