package keyring

import (
	"crypto/aes"
	"crypto/cipher"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
)

const (
	keyBytes     = 32
	maxIDBytes   = 32 // shorter than a key in base64, so that an id can never be one
	maxTextBytes = 1 << 20

	format = "write ID:KEY, with a key from `openssl rand -base64 32`"
)

// Parse reads keys written as ID:KEY, on lines of their own or separated by
// commas. KEY is 32 bytes in base64, and ID up to 32 letters, digits, dots, dashes
// and underscores. A # starts a comment. Errors never quote the text.
func Parse(text string) (*Ring, error) {
	var k keys
	if err := k.parse(text); err != nil {
		return nil, fmt.Errorf("key ring: %w", err)
	}
	return k.ring()
}

// Load is [Parse] for the contents of files, in order.
func Load(paths ...string) (*Ring, error) {
	var k keys
	for i, path := range paths {
		text, err := read(path)
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok && looksLikeKeys(path) {
			return nil, fmt.Errorf("key ring: file %d: %w; give the name of a file, not the keys themselves", i+1, pathErr.Err)
		} else if err != nil {
			return nil, fmt.Errorf("key ring: %w", err)
		}
		if err := k.parse(text); err != nil {
			return nil, fmt.Errorf("key ring: %s: %w", path, err)
		}
	}
	return k.ring()
}

// looksLikeKeys keeps keys that were given in place of a path out of an error.
func looksLikeKeys(path string) bool {
	var k keys
	_ = k.parse(path) // one key is enough, whatever follows it
	return len(k.byID) > 0 || strings.HasSuffix(strings.TrimSpace(path), "=")
}

func read(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, maxTextBytes+1))
	return string(text), err
}

func (k *keys) ring() (*Ring, error) {
	if len(k.byID) == 0 {
		return nil, errors.New("key ring: there is no key; " + format)
	}
	r := new(Ring)
	r.keys.Store(k)
	return r, nil
}

func (k *keys) parse(text string) error {
	switch {
	case len(text) > maxTextBytes:
		return fmt.Errorf("it is over %d bytes, so it is not a list of keys", maxTextBytes)
	case strings.Contains(text, "\x00"):
		return errors.New("it is UTF-16 or binary; save it as UTF-8 text")
	}
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(strings.TrimPrefix(text, "\ufeff"))
	for i, line := range strings.Split(text, "\n") {
		line, _, _ = strings.Cut(line, "#")
		for entry := range strings.SplitSeq(line, ",") {
			if strings.TrimSpace(entry) == "" {
				continue
			}
			if err := k.add(entry); err != nil {
				return fmt.Errorf("line %d: %w", i+1, err)
			}
		}
	}
	return nil
}

func (k *keys) add(entry string) error {
	id, encoded, found := strings.Cut(entry, ":")
	id = strings.TrimSpace(id)
	key, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(encoded), "="))
	switch {
	case !found:
		return errors.New("there is no colon; " + format)
	case !validID(id):
		return fmt.Errorf("the id must be 1 to %d letters, digits, dots, dashes and underscores; %s", maxIDBytes, format)
	case err != nil:
		return errors.New("the key is not base64; " + format)
	case len(key) != keyBytes:
		return fmt.Errorf("the key has %d bytes, not %d; %s", len(key), keyBytes, format)
	case k.byID[id] != nil:
		return errors.New("an earlier key has the same id; give each its own")
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	if err != nil {
		return err
	}
	if k.byID == nil {
		k.sealing, k.byID = id, map[string]cipher.AEAD{}
	}
	k.byID[id] = aead
	return nil
}

func validID(id string) bool {
	return id != "" && len(id) <= maxIDBytes && !strings.ContainsFunc(id, func(r rune) bool {
		return !('a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || r == '.' || r == '-' || r == '_')
	})
}
