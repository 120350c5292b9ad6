package filesink

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay/internal/sinkenv"
)

func TestEveryFolderAboveAFileIsSynced(t *testing.T) {
	root := t.TempDir()
	dir := filepath.Join(root, "new", "out")
	sink, err := New(Config{Dir: dir, NoDateFolders: true})
	require.NoError(t, err)
	var synced sync.Map
	failure := errors.New("the disk failed")
	*sink.syncDir = func(path string) error {
		if failure == nil {
			synced.Store(path, true)
		}
		return failure
	}
	storesDurably := func() {
		t.Helper()
		synced.Clear()
		sinkenv.Write(t, sink, "stored", sinkenv.Message("s", "", "1"))
		for _, path := range []string{root, filepath.Dir(dir), dir, filepath.Join(dir, "subject=s")} {
			_, ok := synced.Load(path)
			assert.True(t, ok, path)
		}
	}

	// The retry finds the folders that the first try made and did not sync.
	sinkenv.Write(t, sink, "unavailable", sinkenv.Message("s", "", "1"))
	failure = nil
	storesDurably()

	require.NoError(t, os.RemoveAll(filepath.Dir(dir)))
	storesDurably()

	// Another process puts a new directory in its place.
	require.NoError(t, os.Rename(dir, dir+".old"))
	require.NoError(t, os.Mkdir(dir, 0o700))
	storesDurably()
}
