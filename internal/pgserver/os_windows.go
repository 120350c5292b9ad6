package pgserver

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/windows"
)

// account is the user that servers run as: on Windows, always the caller.
type account struct{}

func serverAccount() (account, error) { return account{}, nil }

func (account) procAttr() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{CreationFlags: syscall.CREATE_NEW_PROCESS_GROUP}
}

func (account) own(string) error { return nil }

func (account) tempDir() string { return os.TempDir() }

func (account) cacheDir() (string, error) { return os.UserCacheDir() }

// signal goes through pg_ctl, which speaks PostgreSQL's emulation of signals.
func (p *process) signal(mode shutdown) error {
	if p.hasExited() {
		return os.ErrProcessDone
	}
	name := "QUIT"
	if mode == fast {
		name = "INT"
	}
	return exec.Command(filepath.Join(filepath.Dir(p.cmd.Path), "pg_ctl"), "kill", name, strconv.Itoa(p.cmd.Process.Pid)).Run()
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	<-p.exited
}

// guard is a job object, whose members Windows ends when its last handle closes.
type guard struct {
	job   windows.Handle
	close func()
}

func newGuard(string) (*guard, error) {
	job, err := windows.CreateJobObject(nil, nil)
	if err != nil {
		return nil, err
	}
	g := &guard{job: job, close: sync.OnceFunc(func() { _ = windows.CloseHandle(job) })}
	var limits windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION
	limits.BasicLimitInformation.LimitFlags = windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
	_, err = windows.SetInformationJobObject(job, windows.JobObjectExtendedLimitInformation,
		uintptr(unsafe.Pointer(&limits)), uint32(unsafe.Sizeof(limits)))
	if err != nil {
		g.close()
		return nil, err
	}
	return g, nil
}

func (g *guard) watch(pid int) {
	if handle, err := windows.OpenProcess(windows.PROCESS_SET_QUOTA|windows.PROCESS_TERMINATE, false, uint32(pid)); err == nil {
		_ = windows.AssignProcessToJobObject(g.job, handle)
		_ = windows.CloseHandle(handle)
	}
}

func (*guard) forget() {}
