package pgserver

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

const (
	binEnv      = "POSTERN_PG_BIN"
	oldestMajor = 15
)

// installFolders are where packages put PostgreSQL without adding it to PATH.
var installFolders = []string{
	"/usr/lib/postgresql/*/bin",                          // Debian, Ubuntu
	"/usr/pgsql-*/bin",                                   // RPM
	"/usr/libexec/postgresql*",                           // Alpine
	"/opt/homebrew/opt/postgresql*/bin",                  // Homebrew on Apple silicon
	"/usr/local/opt/postgresql*/bin",                     // Homebrew on Intel
	"/home/linuxbrew/.linuxbrew/opt/postgresql*/bin",     // Homebrew on Linux
	"/Applications/Postgres.app/Contents/Versions/*/bin", // Postgres.app
	`C:\Program Files\PostgreSQL\*\bin`,
}

// binaries is a folder of PostgreSQL's server programs.
type binaries struct {
	dir   string
	major int
}

func (b binaries) path(program string) string { return filepath.Join(b.dir, program) }

// findBinaries takes the folder that POSTERN_PG_BIN names, else the first
// usable installation, else a download.
func findBinaries(ctx context.Context, logger *slog.Logger) (binaries, error) {
	owner, err := serverAccount()
	if err != nil {
		return binaries{}, err
	}
	if dir := os.Getenv(binEnv); dir != "" {
		bin, err := probe(ctx, owner, dir)
		if err != nil {
			return binaries{}, fmt.Errorf("%s must name the folder that holds initdb and postgres: %w", binEnv, err)
		}
		return bin, nil
	}
	for _, dir := range installations(ctx) {
		if bin, err := probe(ctx, owner, dir); err == nil {
			return bin, nil
		}
	}
	if err := ctx.Err(); err != nil {
		return binaries{}, err
	}
	cache, err := owner.cacheDir()
	if err != nil {
		return binaries{}, notInstalled(err)
	}
	return downloaded(ctx, owner, source{mavenCentral, checksums[platform()]}, filepath.Join(cache, "postern"), logger)
}

// installations lists the folders that may hold a server, best first.
func installations(ctx context.Context) []string {
	var dirs []string
	if path, err := exec.LookPath("postgres"); err == nil {
		if path, err = filepath.EvalSymlinks(path); err == nil {
			dirs = append(dirs, filepath.Dir(path))
		}
	}
	if out, err := exec.CommandContext(ctx, "pg_config", "--bindir").Output(); err == nil {
		dirs = append(dirs, strings.TrimSpace(string(out)))
	}
	for _, pattern := range installFolders {
		matches, _ := filepath.Glob(pattern)
		slices.Reverse(matches) // the newest version first
		dirs = append(dirs, matches...)
	}
	return dirs
}

var versionPattern = regexp.MustCompile(`\(PostgreSQL\) (\d+)`)

// probe checks that dir holds a server that is recent enough, and that owner may run it.
func probe(ctx context.Context, owner account, dir string) (binaries, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return binaries{}, err
	}
	bin := binaries{dir: dir}
	if _, err := exec.LookPath(bin.path("initdb")); err != nil {
		return binaries{}, err
	}
	cmd := exec.CommandContext(ctx, bin.path("postgres"), "--version")
	cmd.Dir, cmd.SysProcAttr = owner.tempDir(), owner.procAttr()
	out, err := cmd.Output()
	if err != nil {
		return binaries{}, fmt.Errorf("run %s: %w", cmd.Path, err)
	}
	if match := versionPattern.FindSubmatch(out); match != nil {
		bin.major, _ = strconv.Atoi(string(match[1]))
	}
	if bin.major < oldestMajor {
		return binaries{}, fmt.Errorf("%s is %q, and Postern needs %d or newer", cmd.Path, strings.TrimSpace(string(out)), oldestMajor)
	}
	return bin, nil
}

func notInstalled(cause error) error {
	return fmt.Errorf("PostgreSQL %d or newer is not installed, and downloading it failed: %w\nInstall it with\n\n    %s\n\nor set %s to the folder that holds initdb and postgres",
		oldestMajor, cause, installCommand(), binEnv)
}

func installCommand() string {
	switch {
	case runtime.GOOS == "darwin":
		return "brew install postgresql@18"
	case runtime.GOOS == "windows":
		return "winget install PostgreSQL.PostgreSQL.18"
	case exists("/etc/alpine-release"):
		return "sudo apk add postgresql postgresql-contrib"
	case exists("/etc/redhat-release"):
		return "sudo dnf install postgresql-server postgresql-contrib"
	case exists("/etc/arch-release"):
		return "sudo pacman -S postgresql"
	default:
		return "sudo apt-get install postgresql"
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
