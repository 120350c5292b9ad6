//go:build unix

package pgserver

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
)

// account is the user that servers run as. PostgreSQL refuses to run as root,
// so root borrows an unprivileged one; everyone else stays who they are.
type account struct{ borrowed *syscall.Credential }

func serverAccount() (account, error) {
	if os.Geteuid() != 0 {
		return account{}, nil
	}
	for _, name := range []string{"postgres", "nobody"} {
		u, err := user.Lookup(name)
		if err != nil {
			continue
		}
		uid, uidErr := strconv.ParseInt(u.Uid, 10, 64)
		gid, gidErr := strconv.ParseInt(u.Gid, 10, 64)
		if uidErr == nil && gidErr == nil {
			return account{&syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}}, nil
		}
	}
	return account{}, errors.New(`PostgreSQL cannot run as root, and there is no user "postgres" or "nobody": run as an ordinary user`)
}

// procAttr gives the program a process group of its own, so that Ctrl-C reaches
// only this process, which then shuts things down in order.
func (a account) procAttr() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Credential: a.borrowed}
}

func (a account) own(path string) error {
	if a.borrowed == nil {
		return nil
	}
	return os.Chown(path, int(a.borrowed.Uid), int(a.borrowed.Gid))
}

// tempDir returns a temporary directory that the account can reach.
func (a account) tempDir() string {
	dir, err := filepath.Abs(os.TempDir())
	if err != nil {
		return "/tmp"
	}
	for parent := dir; a.borrowed != nil && parent != "/"; parent = filepath.Dir(parent) {
		if info, err := os.Stat(parent); err == nil && info.Mode()&0o001 == 0 {
			return "/tmp"
		}
	}
	return dir
}

// cacheDir returns a cache that the account can read, which root's own is not.
func (a account) cacheDir() (string, error) {
	if a.borrowed != nil {
		return "/var/cache", nil
	}
	return os.UserCacheDir()
}

func (p *process) signal(mode shutdown) error {
	if mode == fast {
		return p.cmd.Process.Signal(syscall.SIGINT)
	}
	return p.cmd.Process.Signal(syscall.SIGQUIT)
}

// kill ends the program's whole process group and waits for the program.
func (p *process) kill() {
	if !p.hasExited() {
		_ = syscall.Kill(-p.cmd.Process.Pid, syscall.SIGKILL)
	}
	<-p.exited
}

// guardScript reads process ids until its input closes, which the kernel
// ensures when this process dies. It then ends the last one named and deletes
// the workspace.
const guardScript = `
while read -r line; do pid=$line; done
if [ -n "$pid" ] && kill -QUIT "$pid"; then
	tries=50
	while kill -0 "$pid" && [ $((tries -= 1)) -gt 0 ]; do sleep 0.1; done
fi
rm -rf "$1"`

type guard struct {
	input io.Writer
	close func()
}

func newGuard(dir string) (*guard, error) {
	cmd := exec.Command("/bin/sh", "-c", guardScript, "postern-guard", dir)
	cmd.Env = []string{"PATH=/usr/bin:/bin:" + os.Getenv("PATH")}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return &guard{input: input, close: sync.OnceFunc(func() {
		_ = input.Close()
		_ = cmd.Wait()
	})}, nil
}

func (g *guard) watch(pid int) { _, _ = fmt.Fprintln(g.input, pid) }

func (g *guard) forget() { _, _ = fmt.Fprintln(g.input) }
