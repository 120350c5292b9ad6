package filesink_test

import (
	"compress/gzip"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/filesink"
	"github.com/postern-outbox/postern/relay/internal/record"
	"github.com/postern-outbox/postern/relay/internal/sinkenv"
	"github.com/postern-outbox/postern/relay/sinktest"
	"github.com/postern-outbox/postern/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var open = sinkenv.Opener(filesink.ParseURL, filesink.New)

// files lists every file under dir, staged ones too, in the order of their names.
func files(t *testing.T, dir string) (paths []string) {
	require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			paths = append(paths, path)
		}
		return err
	}))
	slices.SortStableFunc(paths, func(a, b string) int { return strings.Compare(filepath.Base(a), filepath.Base(b)) })
	return paths
}

func read(t *testing.T, dir string) (messages []relay.Message) {
	for _, path := range files(t, dir) {
		if path == "subject=refused" {
			continue
		}
		file, err := os.Open(filepath.Join(dir, path))
		require.NoError(t, err)
		var lines io.Reader = file
		if strings.HasSuffix(path, ".gz") {
			lines, err = gzip.NewReader(file)
			require.NoError(t, err)
		}
		data, err := io.ReadAll(lines)
		require.NoError(t, err)
		require.NoError(t, file.Close())
		batch, err := record.ParseLines(data)
		require.NoError(t, err)
		messages = append(messages, batch...)
	}
	return messages
}

func TestContract(t *testing.T) {
	for _, params := range []string{"gzip=false", "gzip=true&fsync=false"} {
		t.Run(params, func(t *testing.T) {
			dir := filepath.Join(t.TempDir(), "out")
			require.NoError(t, os.Mkdir(dir, 0o700))
			require.NoError(t, os.WriteFile(filepath.Join(dir, "subject=refused"), nil, 0o600))
			sinktest.Run(t, sinktest.Destination{
				Open: func(t *testing.T) relay.Sink { return open(t, "file://"+dir+"?"+params) },
				Read: func(t *testing.T) []relay.Message { return read(t, dir) },
				Stop: func(t *testing.T) {
					require.NoError(t, os.Rename(dir, dir+".away"))
					require.NoError(t, os.WriteFile(dir, nil, 0o600))
				},
				Start: func(t *testing.T) {
					require.NoError(t, os.Remove(dir))
					require.NoError(t, os.Rename(dir+".away", dir))
				},
				Spoil:      func(m *relay.Message) { m.Headers["Latin-1"] = "\xfc" },
				Refuse:     func(m *relay.Message) { m.Subject = "refused" },
				TellsApart: true,
				Unwritable: map[string]func(*testing.T) relay.Sink{
					"a file in place of the staging folder": func(t *testing.T) relay.Sink {
						other := t.TempDir()
						require.NoError(t, os.WriteFile(filepath.Join(other, ".tmp"), nil, 0o600))
						return open(t, "file://"+other)
					},
					"a link to nowhere": func(t *testing.T) relay.Sink {
						link := filepath.Join(t.TempDir(), "link")
						require.NoError(t, os.Symlink("unmounted/volume", link))
						return open(t, "file://"+link+"/out")
					},
				},
			})
		})
	}
}

func TestPartitions(t *testing.T) {
	at := time.Date(2026, 1, 2, 23, 0, 0, 0, time.FixedZone("", -2*3600))
	for _, c := range []struct{ params, subject, want string }{
		{"", "orders.paid", `subject=orders\.paid/date=2026-01-03/`},
		{"", "../../../x", `subject=\.\.%2F\.\.%2F\.\.%2Fx/date=2026-01-03/`},
		{"by_date=false", `a\b:c>.`, `subject=a%5Cb%3Ac%3E%2E/`},
		{"by_date=false", strings.Repeat("x", 5000), `subject=x{121}~[0-9a-f]{16}/`},
		{"by_subject=false", "s", `date=2026-01-03/`},
		{"by_subject=false&by_date=false", "s", ``},
	} {
		root := t.TempDir()
		t.Chdir(root)
		sink := open(t, "file://new/out?"+c.params)
		require.NoError(t, sink.Check(t.Context()))
		require.NoDirExists(t, "new")
		require.Empty(t, files(t, root))
		m := sinkenv.Message(c.subject, "", "1")
		m.Time = at
		sinkenv.Write(t, sink, "stored stored", m, m)
		assert.Regexp(t, `^new/out/`+c.want+`\d{8}T\d{6}\.\d{9}Z-\w{16}\.jsonl$`, strings.Join(files(t, root), " "))
	}
}

func TestBlockedPartitionStoresNothing(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "subject=blocked"), nil, 0o600))
	sinkenv.Write(t, open(t, "file://"+dir), "failed skipped", sinkenv.Message("blocked", "k", "1"), sinkenv.Message("free", "k", "2"))
	assert.Equal(t, []string{"subject=blocked"}, files(t, dir))
}

func TestOnlyAbandonedStagedFilesAreRemoved(t *testing.T) {
	dir := t.TempDir()
	staging := filepath.Join(dir, ".tmp")
	require.NoError(t, os.Mkdir(staging, 0o700))
	for name, age := range map[string]time.Duration{"1Z-DEAD.jsonl.0.tmp": 2 * time.Hour, "2Z-LIVE.jsonl.0.tmp": time.Minute, "notes.tmp": 2 * time.Hour} {
		require.NoError(t, os.WriteFile(filepath.Join(staging, name), nil, 0o600))
		require.NoError(t, os.Chtimes(filepath.Join(staging, name), time.Time{}, time.Now().Add(-age)))
	}
	sinkenv.Write(t, open(t, "file://"+dir), "stored", sinkenv.Message("s", "", "1"))
	assert.Equal(t, []string{"2Z-LIVE.jsonl.0.tmp", "notes.tmp"}, files(t, staging))
}

func TestBadURLs(t *testing.T) {
	sinkenv.Refuses(t, filesink.ParseURL, filesink.New, map[string]string{
		"file://":              "no directory",
		"file:///x?gzip=maybe": "true or false",
		"file:///x?sync=false": `did you mean "fsync"`,
	})
}
