package filesink

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
)

func (s *Sink) staging() string { return filepath.Join(s.config.Dir, stagingFolder) }

// makeRoot makes the sink's directory and its staging folder, and syncs the
// entries that lead to them. That the directory exists proves nothing: a write
// that failed, or another process, may just have made it.
func (s *Sink) makeRoot() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if info, err := os.Stat(s.config.Dir); err != nil || !os.SameFile(info, s.anchored) {
		s.anchored = nil
	}
	if err := os.MkdirAll(s.staging(), 0o750); err != nil || s.anchored != nil || s.config.NoSync {
		return err
	}
	for dir := s.config.Dir; dir != filepath.Dir(dir); {
		dir = filepath.Dir(dir)
		// The sink has made nothing in a folder that it may not write in.
		if writable(dir) != nil {
			continue
		}
		if err := (*s.syncDir)(dir); err != nil && !errors.Is(err, fs.ErrPermission) {
			return err
		}
	}
	var err error
	s.anchored, err = os.Stat(s.config.Dir)
	return err
}

func makeFolder(path string) error {
	if err := os.MkdirAll(path, 0o750); err != nil {
		return err
	}
	return writable(path)
}

// aboutOnePath reports whether another folder may be spared this error.
func aboutOnePath(err error) bool {
	ofTheDisk := []error{syscall.ENOSPC, syscall.EDQUOT, syscall.EROFS, syscall.EIO, syscall.ESTALE, syscall.EMFILE, syscall.ENFILE}
	return !slices.ContainsFunc(ofTheDisk, func(fault error) bool { return errors.Is(err, fault) })
}

// nearest returns path or, if it is missing, its closest ancestor that is not. A
// link to nowhere is not missing, since no folder can be made in its place.
func nearest(path string) string {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) && filepath.Dir(path) != path {
		return nearest(filepath.Dir(path))
	}
	return path
}

// Check implements [relay.Sink]. It writes and removes a hidden file in the
// directory, or the one that it would be created in, and in its staging folder.
func (s *Sink) Check(context.Context) error {
	for _, dir := range slices.Compact([]string{nearest(s.config.Dir), nearest(s.staging())}) {
		if err := tryWriting(dir); err != nil {
			return fmt.Errorf("cannot write in %s: %w", dir, err)
		}
	}
	return nil
}

func tryWriting(dir string) error {
	file, err := os.CreateTemp(dir, ".postern-check-*.tmp")
	if err != nil {
		return err
	}
	_, err = file.WriteString("\n")
	return errors.Join(err, file.Close(), os.Remove(file.Name()))
}
