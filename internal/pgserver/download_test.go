//go:build unix

package pgserver

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/ulikunitz/xz"
)

// packJar builds a jar in the layout of the real download.
func packJar(t *testing.T, scripts map[string]string) []byte {
	var jar bytes.Buffer
	outer := zip.NewWriter(&jar)
	entry, err := outer.Create("postgres-linux-x86_64.txz")
	require.NoError(t, err)
	compressed, err := xz.NewWriter(entry)
	require.NoError(t, err)
	inner := tar.NewWriter(compressed)
	for name, script := range scripts {
		require.NoError(t, inner.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(script))}))
		_, err = inner.Write([]byte(script))
		require.NoError(t, err)
	}
	require.NoError(t, inner.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: "lib/libpq.so", Linkname: "libpq.so.5"}))
	require.NoError(t, inner.Close())
	require.NoError(t, compressed.Close())
	require.NoError(t, outer.Close())
	return jar.Bytes()
}

func checksum(jar []byte) string { return fmt.Sprintf("%x", sha256.Sum256(jar)) }

// serveJar serves jar, and vouches for it as a Maven repository does.
func serveJar(t *testing.T, jar []byte) *httptest.Server {
	mux := http.NewServeMux()
	mux.HandleFunc(jarPath(), func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(jar) })
	mux.HandleFunc(jarPath()+".sha256", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, checksum(jar)) })
	repository := httptest.NewServer(mux)
	t.Cleanup(repository.Close)
	return repository
}

// reachableDir is a temporary directory that the server's account can read.
func reachableDir(t *testing.T) (account, string) {
	w, err := newWorkspace()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, w.remove()) })
	return w.owner, w.dir
}

func TestDownloadHappensOnceAndRuns(t *testing.T) {
	installed, err := findBinaries(t.Context(), nil)
	require.NoError(t, err)
	scripts := map[string]string{}
	for _, program := range []string{"initdb", "postgres"} {
		scripts["./bin/"+program] = fmt.Sprintf("#!/bin/sh\nexec '%s' \"$@\"\n", installed.path(program))
	}
	jar := packJar(t, scripts)
	repository := serveJar(t, jar)
	owner, cache := reachableDir(t)

	first, err := downloaded(t.Context(), owner, source{repository.URL, checksum(jar)}, cache, nil)
	require.NoError(t, err)
	repository.Close()
	second, err := downloaded(t.Context(), owner, source{repository.URL, checksum(jar)}, cache, nil)
	require.NoError(t, err)
	require.Equal(t, first, second)

	t.Setenv(binEnv, first.dir)
	s := start(t, Config{NoFsync: true})
	require.Equal(t, first, s.bin)
	require.Equal(t, "1", ask(t, s.URL(), "SELECT 1"))
}

func TestFailedDownloadLeavesNothingAndSaysHowToInstall(t *testing.T) {
	t.Parallel()
	good, escaping := packJar(t, nil), packJar(t, map[string]string{"../outside": "x"})
	for want, from := range map[string]source{
		"404":                   {serveJar(t, good).URL + "/elsewhere", checksum(good)},
		"does not match":        {serveJar(t, packJar(t, map[string]string{"swapped": "x"})).URL, checksum(good)},
		"has a pinned checksum": {serveJar(t, good).URL, ""},
		"escapes":               {serveJar(t, escaping).URL, checksum(escaping)},
	} {
		owner, cache := reachableDir(t)
		_, err := downloaded(t.Context(), owner, from, cache, nil)
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, installCommand())
		left, err := os.ReadDir(cache)
		require.NoError(t, err)
		require.Empty(t, left)
	}
}

func TestOverrideMustBeARecentServer(t *testing.T) {
	_, dir := reachableDir(t)
	t.Setenv(binEnv, dir)
	_, err := Start(t.Context(), Config{})
	require.ErrorContains(t, err, binEnv)

	for _, program := range []string{"initdb", "postgres"} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, program), []byte("#!/bin/sh\necho 'postgres (PostgreSQL) 14.9'\n"), 0o755))
	}
	_, err = Start(t.Context(), Config{})
	require.ErrorContains(t, err, "needs 15 or newer")
}
