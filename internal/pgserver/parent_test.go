package pgserver

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const parentEnv = "POSTERN_TEST_ACT_AS_PARENT"

// actAsParent starts a server, says where it is, and waits to be killed.
func actAsParent() {
	s, err := Start(context.Background(), Config{NoFsync: true})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(s.Addr(), s.work.dir)
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(1)
}

func TestServerDiesWithItsParent(t *testing.T) {
	t.Parallel()
	parent := exec.Command(os.Args[0])
	parent.Env, parent.Stderr = append(os.Environ(), parentEnv+"=1"), os.Stderr
	_, err := parent.StdinPipe()
	require.NoError(t, err)
	out, err := parent.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, parent.Start())
	var addr, dir string
	_, err = fmt.Fscanln(out, &addr, &dir)
	require.NoError(t, err)
	listening := func() bool {
		conn, err := net.Dial("tcp", addr)
		if err == nil {
			conn.Close()
		}
		return err == nil
	}
	require.True(t, listening())

	require.NoError(t, parent.Process.Kill())
	require.Error(t, parent.Wait())
	require.Eventually(t, func() bool {
		return !listening() && (runtime.GOOS == "windows" || !exists(dir))
	}, 30*time.Second, pollInterval)
}
