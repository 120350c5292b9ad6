// Package committime lets a sink tell its route which part of a write was the
// commit, without widening the public sink interface.
package committime

import (
	"context"
	"time"
)

type key struct{}

// Notify returns a context under which [Record] calls report.
func Notify(ctx context.Context, report func(messages int, took time.Duration)) context.Context {
	return context.WithValue(ctx, key{}, report)
}

// Record reports that the commit, fsync or rename which made some messages
// durable began at start and has just ended.
func Record(ctx context.Context, messages int, start time.Time) {
	if report, ok := ctx.Value(key{}).(func(int, time.Duration)); ok {
		report(messages, time.Since(start))
	}
}
