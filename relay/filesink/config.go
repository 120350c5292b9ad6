package filesink

import (
	"errors"
	"path/filepath"
	"strings"

	"github.com/postern-outbox/postern/internal/sinkurl"
)

// Config describes a directory of JSON Lines files.
type Config struct {
	// Dir is created when it is missing.
	Dir string
	// Gzip compresses each file.
	Gzip bool
	// NoSync acknowledges before a file is on disk, so a crash of the machine can
	// lose messages.
	NoSync bool
	// NoSubjectFolders and NoDateFolders each leave out a level of partitioning.
	NoSubjectFolders, NoDateFolders bool
}

// ParseURL reads a URL such as file:///var/lib/events?gzip=true, or
// file://events for a relative path.
func ParseURL(raw string) (Config, error) {
	u, err := sinkurl.Parse(raw, "file")
	if err != nil {
		return Config{}, err
	}
	dir := u.Path
	if dir == "" {
		return Config{}, errors.New("the URL names no directory: write file:///absolute/path or file://relative/path")
	}
	if drive := strings.TrimPrefix(dir, "/"); filepath.VolumeName(drive) != "" {
		dir = drive // file:///C:/events
	}
	config := Config{
		Dir:              filepath.FromSlash(dir),
		Gzip:             u.Bool("gzip", false),
		NoSync:           !u.Bool("fsync", true),
		NoSubjectFolders: !u.Bool("by_subject", true),
		NoDateFolders:    !u.Bool("by_date", true),
	}
	return config, u.Err()
}
