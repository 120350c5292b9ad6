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
	// syncDir lets a test see what is synced. A pointer keeps Sink comparable.
	syncDir *func(path string) error
	sampler ordered.Sampler

	mu        sync.Mutex
	lastStamp int64
	lastSweep time.Time
	// anchored is the directory as it was when those above it were last synced.
	anchored fs.FileInfo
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
	return &Sink{config: config, syncDir: new(syncDir)}, nil
}

// Write implements [relay.Sink].
func (s *Sink) Write(ctx context.Context, batch []relay.Message) []error {
	if len(batch) == 0 {
		return nil
	}
	if err := s.makeRoot(); err != nil {
		return ordered.All(len(batch), unavailable(err))
	}
	s.sweep(s.staging())
	folders := map[string]error{}
	return ordered.Writer[placed]{
		// Folders are made first, so one that cannot be costs the others nothing.
		Prepare: func(m *relay.Message) (placed, error) {
			if err := record.Validate(m); err != nil {
				return placed{}, err
			}
			folder := s.folder(m)
			err, tried := folders[folder]
			if !tried {
				if err = makeFolder(folder); err != nil && folder != s.config.Dir && aboutOnePath(err) {
					err = fmt.Errorf("write files: %w", err)
				} else if err != nil {
					err = unavailable(err)
				}
				folders[folder] = err
			}
			return placed{m, folder}, err
		},
		Together: ordered.Always[placed],
		Sampler:  &s.sampler,
		Send: func(ctx context.Context, round []placed) []error {
			err := s.store(ctx, round)
			if errors.As(err, new(*os.LinkError)) && aboutOnePath(err) {
				err = ordered.Bisect(fmt.Errorf("write files: %w", err))
			} else if err != nil {
				err = unavailable(err)
			}
			return ordered.All(len(round), err)
		},
	}.Write(ctx, batch)
}

func unavailable(err error) error { return relay.Unavailable(fmt.Errorf("write files: %w", err)) }

// placed is a message and the folder that it goes to.
type placed struct {
	message *relay.Message
	folder  string
}

type file struct {
	staged, final string
	messages      []*relay.Message
}

func (s *Sink) store(ctx context.Context, round []placed) (err error) {
	name, files := s.nextName(), map[string]*file{}
	for _, p := range round {
		if files[p.folder] == nil {
			staged := filepath.Join(s.staging(), name+"."+strconv.Itoa(len(files))+".tmp")
			files[p.folder] = &file{staged: staged, final: filepath.Join(p.folder, name)}
		}
		files[p.folder].messages = append(files[p.folder].messages, p.message)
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
	// A folder that is there already may be from a write that never synced it.
	changed := map[string]bool{s.config.Dir: true}
	for folder, f := range files {
		if err := os.Rename(f.staged, f.final); err != nil {
			return err
		}
		for ; !changed[folder]; folder = filepath.Dir(folder) {
			changed[folder] = true
		}
	}
	if !s.config.NoSync {
		if err := each(ctx, changed, func(dir string, _ bool) error { return (*s.syncDir)(dir) }); err != nil {
			return err
		}
	}
	committime.Record(ctx, len(round), commitStart)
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
	return errors.Join(err, out.Close())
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

// Close implements [relay.Sink]. The sink holds nothing between writes.
func (s *Sink) Close() error { return nil }
