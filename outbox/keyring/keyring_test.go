package keyring_test

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/outbox/keyring"
)

var (
	rawOld = bytes.Repeat([]byte("o"), 32)
	keyOld = base64.StdEncoding.EncodeToString(rawOld)
	keyNew = base64.StdEncoding.EncodeToString(bytes.Repeat([]byte("n"), 32))
)

func parse(t testing.TB, text string) *keyring.Ring {
	t.Helper()
	ring, err := keyring.Parse(text)
	require.NoError(t, err)
	return ring
}

func seal(t testing.TB, ring *keyring.Ring, payload string) outbox.Message {
	t.Helper()
	m := outbox.Message{ID: "id", Payload: []byte(payload)}
	require.NoError(t, ring.Seal(t.Context(), &m))
	return m
}

func TestTheEnvelopeIsAsDocumented(t *testing.T) {
	ring := parse(t, "old:"+keyOld)
	m := seal(t, ring, "hello")
	require.Equal(t, map[string]string{"Encryption-Key-Id": "old"}, m.Headers)
	require.NotEqual(t, m.Payload, seal(t, ring, "hello").Payload)

	block, err := aes.NewCipher(rawOld)
	require.NoError(t, err)
	gcm, err := cipher.NewGCM(block)
	require.NoError(t, err)
	require.EqualValues(t, 1, m.Payload[0])
	plain, err := gcm.Open(nil, m.Payload[1:13], m.Payload[13:], []byte("id"))
	require.NoError(t, err)
	require.Equal(t, "hello", string(plain))
}

func TestRotation(t *testing.T) {
	ring := parse(t, "old:"+keyOld)
	before, after := seal(t, ring, "before"), seal(t, parse(t, "new:"+keyNew), "")
	_, err := ring.Open(after.ID, after.Headers, after.Payload)
	require.ErrorIs(t, err, keyring.ErrUnknownKey)

	ring.Replace(parse(t, "new:"+keyNew+",old:"+keyOld))
	require.Equal(t, "new", seal(t, ring, "").Headers[keyring.Header])
	for want, m := range map[string]outbox.Message{"before": before, "": after, "plain": {Payload: []byte("plain")}} {
		plain, err := ring.Open(m.ID, m.Headers, m.Payload)
		require.NoError(t, err)
		require.Equal(t, want, string(plain))
	}
}

func TestAnyChangeIsCorruption(t *testing.T) {
	ring := parse(t, "old:"+keyOld+"\nnew:"+keyNew)
	m := seal(t, ring, "hello")
	requireCorrupt := func(id string, headers map[string]string, payload []byte) {
		t.Helper()
		_, err := ring.Open(id, headers, payload)
		require.ErrorIs(t, err, keyring.ErrCorrupt)
	}
	requireCorrupt("another id", m.Headers, m.Payload)
	for _, keyID := range []string{"new", "", "no key\n"} {
		requireCorrupt(m.ID, map[string]string{keyring.Header: keyID}, m.Payload)
	}
	for i := range m.Payload {
		flipped := bytes.Clone(m.Payload)
		flipped[i] ^= 1
		requireCorrupt(m.ID, m.Headers, flipped)
		requireCorrupt(m.ID, m.Headers, m.Payload[:i])
	}
}

func TestSealRefuses(t *testing.T) {
	ring := parse(t, "old:"+keyOld)
	sealed := seal(t, ring, "hello")
	require.ErrorContains(t, ring.Seal(t.Context(), &sealed), "sealed already")
	require.ErrorContains(t, ring.Seal(t.Context(), &outbox.Message{}), "needs an id")
	require.ErrorContains(t, new(keyring.Ring).Seal(t.Context(), &outbox.Message{ID: "id"}), "empty")
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	m := seal(t, parse(t, "old:"+keyOld), "hello")
	first, second := filepath.Join(t.TempDir(), "first"), filepath.Join(t.TempDir(), "second")
	require.NoError(t, os.WriteFile(first, []byte("\ufeff# keys\r\n\r\n new : "+keyNew+" # current\r\n"), 0o600))
	require.NoError(t, os.WriteFile(second, []byte("# retired\rold:"+strings.TrimRight(keyOld, "=")+","), 0o600))
	ring, err := keyring.Load(first, second)
	require.NoError(t, err)
	require.Equal(t, "new", seal(t, ring, "").Headers[keyring.Header])
	_, err = ring.Open(m.ID, m.Headers, m.Payload)
	require.NoError(t, err)
	require.NotContains(t, fmt.Sprintf("%+v %#v", ring, ring), "111") // a byte of the key

	_, err = keyring.Load(first + ".absent")
	require.ErrorIs(t, err, os.ErrNotExist)
	for _, keys := range []string{keyOld, "old:" + keyOld, "old:" + strings.TrimRight(keyOld, "="), "old:" + keyOld + " # current"} {
		_, err = keyring.Load(keys)
		require.ErrorContains(t, err, "not the keys themselves")
		require.NotContains(t, err.Error(), keyOld[:8])
	}
}

func TestErrorsNameTheCauseAndNeverTheKey(t *testing.T) {
	for text, want := range map[string]string{
		"# nothing":                      "there is no key",
		"\n" + keyOld:                    "line 2: there is no colon",
		keyOld + ":old":                  "the id must be",
		"old:!" + keyOld:                 "not base64",
		"old:" + keyOld[:24]:             "18 bytes, not 32",
		"a:" + keyOld + ",a:" + keyNew:   "same id",
		"\xff\xfea\x00:\x00":             "UTF-16",
		strings.Repeat(" ", 1<<20) + "x": "not a list of keys",
	} {
		_, err := keyring.Parse(text)
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), keyOld[:8])
	}
}

func FuzzOpen(f *testing.F) {
	ring := parse(f, "old:"+keyOld)
	const secret = "hello"
	f.Add("id", "old", seal(f, ring, secret).Payload)
	f.Add("id", "new", []byte{1})
	f.Add("", "", []byte{})
	f.Fuzz(func(t *testing.T, id, keyID string, payload []byte) {
		if plain, err := ring.Open(id, map[string]string{keyring.Header: keyID}, payload); err == nil {
			require.Equal(t, []string{"id", "old", secret}, []string{id, keyID, string(plain)}, "a forgery opened")
		}
		m := outbox.Message{ID: "x" + id, Payload: payload}
		require.NoError(t, ring.Seal(t.Context(), &m))
		plain, err := ring.Open(m.ID, m.Headers, m.Payload)
		require.NoError(t, err)
		require.Equal(t, string(payload), string(plain))
	})
}

func FuzzParse(f *testing.F) {
	f.Add("a:" + keyOld + ", b:" + keyNew + " # c\r\n")
	f.Add("\ufeff:")
	f.Fuzz(func(t *testing.T, text string) {
		ring, err := keyring.Parse(text)
		if err != nil {
			require.NotContains(t, err.Error(), keyOld[:8])
			return
		}
		m := seal(t, ring, "hello")
		_, err = ring.Open(m.ID, m.Headers, m.Payload)
		require.NoError(t, err)
	})
}
