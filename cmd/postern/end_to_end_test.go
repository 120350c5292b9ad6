package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/cmd/postern/internal/demo"
	"github.com/postern-outbox/postern/internal/natsserver"
	"github.com/postern-outbox/postern/test/testenv"
)

func TestFileReachesJetStreamOnceAndInOrder(t *testing.T) {
	t.Parallel()
	const lines, keys = 100_000, 500
	var file bytes.Buffer
	want := map[string][]string{}
	for n := range lines {
		key := fmt.Sprint("customer-", n*n%7919%keys)
		line := fmt.Sprintf(`{"n": %d, "customer": %q}`, n, key)
		want[key] = append(want[key], line)
		file.WriteString(line + "\n")
	}
	path := filepath.Join(t.TempDir(), "orders.jsonl")
	require.NoError(t, os.WriteFile(path, file.Bytes(), 0o600))

	for name, kills := range map[string]int{"undisturbed": 0, "relay killed twice": 2} {
		t.Run(name, func(t *testing.T) {
			pool := testenv.Pool(t)
			schema := testenv.Schema(t, pool)
			waiting := func() (n int) {
				require.NoError(t, pool.QueryRow(t.Context(), "SELECT count(*) FROM "+schema+".messages").Scan(&n))
				return n
			}
			server, err := natsserver.Start(natsserver.Config{})
			require.NoError(t, err)
			defer server.Close()
			stored := storedIn(t, server.URL(), "ORDERS")
			command := func(args ...string) *exec.Cmd {
				cmd := exec.CommandContext(t.Context(), testenv.Binary(t), append(args, "--schema", schema)...)
				cmd.Env = append(os.Environ(), "POSTERN_DATABASE_URL="+testenv.URL(t))
				return cmd
			}
			relayArgs := []string{"relay", "--from", "orders", "--to", server.URL() + "/ORDERS?create=true", "--lease", "2s", "--drain"}

			out, err := command("publish", "orders", path, "--key-field", "customer").CombinedOutput()
			require.NoError(t, err, "%s", out)
			for range kills {
				relay, target := command(relayArgs...), stored()+lines/20
				require.NoError(t, relay.Start())
				require.Eventually(t, func() bool { return stored() >= target }, 3*time.Minute, 5*time.Millisecond)
				require.NoError(t, relay.Process.Kill())
				require.Error(t, relay.Wait())
				require.Positive(t, waiting(), "the kill came too late to test anything")
			}
			out, err = command(relayArgs...).CombinedOutput()
			require.NoError(t, err, "%s", out)

			require.Zero(t, waiting())
			got := map[string][]string{}
			require.NoError(t, demo.ReadStream(t.Context(), server.URL(), "ORDERS", func(_, key string, payload []byte) {
				got[key] = append(got[key], string(payload))
			}))
			require.Len(t, got, len(want))
			for key := range want {
				require.Equal(t, want[key], got[key])
			}
		})
	}
}

// storedIn returns a function that counts a stream's messages, or gives 0 while there is no stream.
func storedIn(t *testing.T, natsURL, name string) func() uint64 {
	conn, err := nats.Connect(natsURL)
	require.NoError(t, err)
	t.Cleanup(conn.Close)
	js, err := jetstream.New(conn)
	require.NoError(t, err)
	return func() uint64 {
		stream, err := js.Stream(t.Context(), name)
		if err != nil {
			return 0
		}
		return stream.CachedInfo().State.Msgs
	}
}
