//go:build compat

package compat

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/postern-outbox/postern/test/testenv"
)

// releases has a line for each release that this tree must stay compatible with.
var releases = []*build{
	{name: "a7f856f", commit: "a7f856f12e2b17810657fcb10e6f3147a2160737"},
}

// current is the working tree, uncommitted changes included.
var current = &build{name: "current"}

// build is one version of Postern: its source, and the paths of its programs.
type build struct {
	name, commit    string
	source          string
	postern, client string
}

func TestMain(m *testing.M) {
	if err := buildAll(); err != nil {
		log.Fatal(err)
	}
	testenv.Main(m)
}

// eachRelease runs test against every release, beside the other tests.
func eachRelease(t *testing.T, test func(t *testing.T, release *build)) {
	t.Parallel()
	for _, release := range releases {
		t.Run(release.name, func(t *testing.T) {
			t.Parallel()
			test(t, release)
		})
	}
}

// buildAll works in the user's cache folder. Go's build cache goes by path, so a
// release that stays in one place is compiled and linked only once.
func buildAll() error {
	cache, err := os.UserCacheDir()
	if err != nil {
		return err
	}
	cache = filepath.Join(cache, "postern-compat")
	if current.source, err = filepath.Abs("../.."); err != nil {
		return err
	}
	// Each checkout has its own programs.
	cache = filepath.Join(cache, fmt.Sprintf("%x", sha256.Sum256([]byte(current.source)))[:12])
	for _, release := range releases {
		if err := release.export(filepath.Join(cache, release.name, "source")); err != nil {
			return err
		}
	}
	var builds errgroup.Group
	for _, b := range append([]*build{current}, releases...) {
		builds.Go(func() error { return b.compile(filepath.Join(cache, b.name)) })
	}
	return builds.Wait()
}

// export writes the release's source afresh, so that a stray edit does not last.
func (b *build) export(dir string) error {
	if _, err := output(current.source, "git", "cat-file", "-e", b.commit+"^{commit}"); err != nil {
		return fmt.Errorf("the release %s is not in this checkout's history, which a shallow clone or a source archive lacks: "+
			"run 'git fetch --unshallow', or clone the repository in full\n%w", b.name, err)
	}
	b.source = dir
	if err := errors.Join(os.RemoveAll(dir), os.MkdirAll(dir, 0o755)); err != nil {
		return err
	}
	archive := dir + ".tar"
	if _, err := output(current.source, "git", "archive", "-o", archive, b.commit); err != nil {
		return err
	}
	_, err := output(dir, "tar", "-xf", archive)
	return errors.Join(err, os.Remove(archive))
}

func (b *build) compile(dir string) error {
	here := filepath.Join(current.source, "test/compat")
	overlay := filepath.Join(dir, "overlay.json")
	added := fmt.Sprintf(`{"Replace": {%q: %q}}`, filepath.Join(b.source, "cmd/postern/zz_describe.go"), filepath.Join(here, "testdata/describe.go"))
	if err := errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(overlay, []byte(added), 0o644)); err != nil {
		return err
	}
	b.postern, b.client = filepath.Join(dir, "postern"), filepath.Join(dir, "client")
	// A file that is named on the command line takes its imports from the module in which go runs.
	for program, source := range map[string]string{b.postern: "./cmd/postern", b.client: filepath.Join(here, "client/main.go")} {
		if _, err := output(b.source, "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-overlay", overlay, "-o", program, source); err != nil {
			return fmt.Errorf("build %s: %w", b.name, err)
		}
	}
	return nil
}

// read returns a file of the build's source.
func (b *build) read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(b.source, path))
	require.NoError(t, err)
	return string(text)
}

// output runs a tool in dir. Its error holds what the tool printed.
func output(dir, tool string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.Command(tool, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	stdout, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w\n%s%s", tool, strings.Join(args, " "), err, stdout, &stderr)
	}
	return string(stdout), nil
}
