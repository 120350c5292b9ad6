// Package filesink stores each batch as JSON Lines, a file per subject and date:
//
//	DIR/subject=orders.paid/date=2026-01-02/20260102T030405.000000000Z-RANDOM.jsonl
//
// Every file of a batch is written and synced under DIR/.tmp before any is
// renamed into place, so a reader never sees part of a file. A message is stored
// once the directories above its file are synced too.
package filesink

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/postern-outbox/postern/relay"
	"github.com/postern-outbox/postern/relay/internal/committime"
	"github.com/postern-outbox/postern/relay/internal/ordered"
	"github.com/postern-outbox/postern/relay/internal/record"
)

const (
	stagingFolder = ".tmp"
	// abandonedAfter is the age at which a staged file must be a dead process's.
	abandonedAfter = time.Hour
	parallelSyncs  = 8
)

// Sink is a [relay.Sink] for one directory, which several sinks may share.
type Sink struct {
	config Config

	mu        sync.Mutex
	lastStamp int64
	lastSweep time.Time
}

// New checks the configuration. It does not touch the directory.
func New(config Config) (*Sink, error) {
	if config.Dir == "" {
		return nil, errors.New("the directory must be given")
	}
	var err error
	if config.Dir, err = filepath.Abs(config.Dir); err != nil {
		return nil, fmt.Errorf("find the directory: %w", err)
	}
	return &Sink{config: config}, nil
}

// Write implements [relay.Sink].
func (s *Sink) Write(ctx context.Context, batch []relay.Message) []error {
	return ordered.Writer[*relay.Message]{
		Prepare:  record.Prepare,
		Together: ordered.Always[*relay.Message],
		Send: func(ctx context.Context, messages []*relay.Message) []error {
			err := s.store(ctx, messages)
			if err != nil {
				err = relay.Unavailable(fmt.Errorf("write files: %w", err))
			}
			return ordered.All(len(messages), err)
		},
	}.Write(ctx, batch)
}

type file struct {
	staged, final string
	messages      []*relay.Message
}

func (s *Sink) store(ctx context.Context, messages []*relay.Message) (err error) {
	staging := filepath.Join(s.config.Dir, stagingFolder)
	// A new directory's own entry must be synced too, up to one that was there.
	top, _, _ := nearest(s.config.Dir)
	if err := os.MkdirAll(staging, 0o750); err != nil {
		return err
	}
	s.sweep(staging)

	name, files := s.nextName(), map[string]*file{}
	for _, m := range messages {
		folder := s.folder(m)
		if files[folder] == nil {
			staged := filepath.Join(staging, name+"."+strconv.Itoa(len(files))+".tmp")
			files[folder] = &file{staged: staged, final: filepath.Join(folder, name)}
		}
		files[folder].messages = append(files[folder].messages, m)
	}
	defer func() {
		if err != nil {
			for _, f := range files {
				_, _ = os.Remove(f.staged), os.Remove(f.final)
			}
		}
	}()
	if err := each(ctx, files, func(_ string, f *file) error { return s.stage(f) }); err != nil {
		return err
	}
	commitStart := time.Now()
	changed := map[string]bool{top: true}
	for folder, f := range files {
		if err := os.Rename(f.staged, f.final); err != nil {
			return err
		}
		for ; !changed[folder]; folder = filepath.Dir(folder) {
			changed[folder] = true
		}
	}
	if !s.config.NoSync {
		if err := each(ctx, changed, func(dir string, _ bool) error { return syncDir(dir) }); err != nil {
			return err
		}
	}
	committime.Record(ctx, len(messages), commitStart)
	return nil
}

// each runs step on a few entries at a time, so that their syncs overlap.
func each[V any](ctx context.Context, entries map[string]V, step func(string, V) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelSyncs)
	for name, value := range entries {
		group.Go(func() error {
			if err := ctx.Err(); err != nil {
				return err
			}
			return step(name, value)
		})
	}
	return group.Wait()
}

func (s *Sink) stage(f *file) error {
	out, err := os.OpenFile(f.staged, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o640)
	if err != nil {
		return err
	}
	err = record.WriteLines(out, nil, f.messages, s.config.Gzip)
	if err == nil && !s.config.NoSync {
		err = out.Sync()
	}
	if err := errors.Join(err, out.Close()); err != nil {
		return err
	}
	return os.MkdirAll(filepath.Dir(f.final), 0o750)
}

// sweep now and then removes what killed processes left staged. None of it was
// acknowledged, and a failure only leaves it for the next sweep.
func (s *Sink) sweep(staging string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.lastSweep) < abandonedAfter {
		return
	}
	s.lastSweep = time.Now()
	entries, _ := os.ReadDir(staging)
	for _, entry := range entries {
		ours, _ := filepath.Match("*Z-*.jsonl*.tmp", entry.Name())
		if info, err := entry.Info(); ours && err == nil && time.Since(info.ModTime()) > abandonedAfter {
			_ = os.Remove(filepath.Join(staging, entry.Name()))
		}
	}
}

// nearest returns path or, if it is missing, its closest ancestor that is not.
func nearest(path string) (string, fs.FileInfo, error) {
	info, err := os.Stat(path)
	if parent := filepath.Dir(path); errors.Is(err, fs.ErrNotExist) && parent != path {
		return nearest(parent)
	}
	return path, info, err
}

// Check implements [relay.Sink]. It asks whether the directory, or the one that
// it would be created in, is writable.
func (s *Sink) Check(context.Context) error {
	path, info, err := nearest(s.config.Dir)
	if err == nil && !info.IsDir() {
		err = errors.New("not a directory")
	}
	if err == nil {
		err = writable(path)
	}
	if err != nil {
		return fmt.Errorf("cannot write in %s: %w", path, err)
	}
	return nil
}

// Close implements [relay.Sink]. The sink holds nothing between writes.
func (s *Sink) Close() error { return nil }
