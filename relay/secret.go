package relay

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"
)

const maxSecretFile = 1 << 20

// Secret is a password, token or key. Printing, logging or encoding it shows a
// placeholder. The zero value is the empty secret.
type Secret struct {
	// A pointer, because fmt looks into unexported fields without calling their
	// methods, and then shows only an address.
	value *string
	file  string
}

// NewSecret returns the secret held by the named file or, if file is empty,
// the given value. Sinks read the file each time they connect, so it can be
// rotated under a running relay.
func NewSecret(value, file string) Secret {
	if file != "" || value == "" {
		return Secret{file: file}
	}
	return Secret{value: &value}
}

// IsZero reports whether neither a value nor a file was given.
func (s Secret) IsZero() bool { return s.value == nil && s.file == "" }

// Reveal returns the secret. A file is read anew on each call, without its
// byte order mark and the line breaks around its text.
func (s Secret) Reveal() (string, error) {
	if s.value != nil {
		return *s.value, nil
	}
	if s.file == "" {
		return "", nil
	}
	f, err := os.Open(s.file)
	if err != nil {
		return "", fmt.Errorf("read secret: %w", err)
	}
	defer func() { _ = f.Close() }()
	data, err := io.ReadAll(io.LimitReader(f, maxSecretFile+1))
	switch {
	case err != nil:
		return "", fmt.Errorf("read secret: %w", err)
	case len(data) > maxSecretFile:
		return "", fmt.Errorf("secret file %s is larger than 1 MiB", s.file)
	case !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0:
		return "", fmt.Errorf("secret file %s is not UTF-8 text (UTF-16?): save it as UTF-8", s.file)
	}
	text := strings.Trim(strings.TrimPrefix(string(data), "\uFEFF"), "\r\n")
	if text == "" {
		return "", fmt.Errorf("secret file %s is empty", s.file)
	}
	return text, nil
}

// String returns a placeholder, or nothing for the zero value.
func (s Secret) String() string {
	if s.IsZero() {
		return ""
	}
	return "xxxxx"
}

// Format writes the placeholder, whatever the verb.
func (s Secret) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, s.String()) }

// MarshalText returns the placeholder, for JSON, YAML and slog.
func (s Secret) MarshalText() ([]byte, error) { return []byte(s.String()), nil }
