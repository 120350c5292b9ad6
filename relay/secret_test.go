package relay_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay"
)

func TestSecretIsNeverShown(t *testing.T) {
	secret := relay.NewSecret("hunter2", "")
	holder := struct{ Exported, unexported relay.Secret }{secret, secret}
	var out bytes.Buffer
	for _, value := range []any{secret, &secret, holder, &holder} {
		for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%d", "%p"} {
			fmt.Fprintf(&out, verb, value)
		}
		require.NoError(t, json.NewEncoder(&out).Encode(value))
		slog.New(slog.NewTextHandler(&out, nil)).Info("", "secret", value)
		slog.New(slog.NewJSONHandler(&out, nil)).Info("", "secret", value)
	}
	assert.NotContains(t, out.String(), "hunter2")
	revealed, err := secret.Reveal()
	require.NoError(t, err)
	assert.Equal(t, "hunter2", revealed)
}

func TestSecretFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "secret")
	secret := relay.NewSecret("", path)
	_, err := secret.Reveal()
	require.ErrorIs(t, err, os.ErrNotExist)
	for content, want := range map[string]string{"one": "one", "\uFEFFtwo\r\n\r\n": "two", "\n three \n": " three "} {
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		got, err := secret.Reveal()
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for content, want := range map[string]string{"\n": "empty", "\xff\xfep\x00": "UTF-16", "p\x00w\x00": "UTF-16", strings.Repeat("x", 2<<20): "1 MiB"} {
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		_, err := secret.Reveal()
		assert.ErrorContains(t, err, want)
	}
}
