package main

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postern-outbox/postern/benchmarks/internal/rig"
	"github.com/postern-outbox/postern/outbox"
	"github.com/postern-outbox/postern/subscriber"
)

// step is one row of the table.
type step struct {
	choice string
	// reference marks the safe step that the following ones are compared with.
	reference bool
	install   install
	messages  int
	work      work
}

type install int

const (
	ordinary install = iota
	unlogged
	withStandby
)

// work moves the load, enters each message in the tally, and returns the time that counts.
type work func(context.Context, *pgxpool.Pool, rig.Load, *rig.Tally) (time.Duration, error)

// Steps that commit each message get few, and those that batch get many.
const few, many = 1500, 100_000

var steps = []step{
	{choice: "**Publish** one message per commit", reference: true, messages: few, work: confirmed(1)},
	{choice: "Publish 1,000 per commit", messages: many, work: confirmed(1000)},
	{choice: "Publish one at a time through a `Buffer`", messages: many, work: buffered},
	{choice: "Publish one per commit, `UNLOGGED` install", install: unlogged, messages: few, work: confirmed(1)},
	{choice: "Publish 1,000 per commit, `UNLOGGED` install", install: unlogged, messages: many, work: confirmed(1000)},
	{choice: "Publish one per commit, synchronous standby", install: withStandby, messages: few, work: confirmed(1)},
	{choice: "Publish 1,000 per commit, synchronous standby", install: withStandby, messages: many, work: confirmed(1000)},

	{choice: "**Acknowledge** each message, `FlushSize: 1`", reference: true, messages: few, work: drained(subscriber.Config{FlushSize: 1})},
	{choice: "`FlushSize: 1` with `AsyncAck`", messages: few, work: drained(subscriber.Config{FlushSize: 1, AsyncAck: true})},
	{choice: "Acknowledge in batches, the default", messages: many, work: drained(subscriber.Config{})},
	{choice: "Batches with `AsyncAck`", messages: many, work: drained(subscriber.Config{AsyncAck: true})},
	{choice: "Batches, `UNLOGGED` install", install: unlogged, messages: many, work: drained(subscriber.Config{})},
	{choice: "Batches, synchronous standby", install: withStandby, messages: many, work: drained(subscriber.Config{})},
}

const storedIDs = "SELECT id FROM postern.messages"

// confirmed waits for each batch's commit before it sends the next.
func confirmed(size int) work {
	return func(ctx context.Context, pool *pgxpool.Pool, load rig.Load, tally *rig.Tally) (time.Duration, error) {
		publish, messages := rig.Publish(pool, outbox.WakeAuto), load.Batch(0, load.Messages)
		began := time.Now()
		for batch := range slices.Chunk(messages, size) {
			if err := publish(ctx, batch); err != nil {
				return 0, err
			}
		}
		return time.Since(began), tally.AddRows(ctx, pool, storedIDs)
	}
}

// buffered waits for no confirmation until it closes the buffer.
func buffered(ctx context.Context, pool *pgxpool.Pool, load rig.Load, tally *rig.Tally) (time.Duration, error) {
	publisher, err := outbox.New(outbox.Config{})
	if err != nil {
		return 0, err
	}
	buffer, err := publisher.NewBuffer(pool, outbox.BufferConfig{})
	if err != nil {
		return 0, err
	}
	messages := load.Batch(0, load.Messages)
	began := time.Now()
	for _, m := range messages {
		if _, err = buffer.Publish(ctx, m); err != nil {
			break
		}
	}
	if err = errors.Join(err, buffer.Close(ctx)); err != nil {
		return 0, err
	}
	return time.Since(began), tally.AddRows(ctx, pool, storedIDs)
}

// drained times a preloaded queue up to its last flush.
func drained(settings subscriber.Config) work {
	return func(ctx context.Context, pool *pgxpool.Pool, load rig.Load, tally *rig.Tally) (time.Duration, error) {
		if err := load.Preload(ctx, 2, rig.Publish(pool, outbox.WakeAuto)); err != nil {
			return 0, err
		}
		var took time.Duration
		cfg, began := settings, time.Now()
		cfg.Handler, cfg.Drain = tally.Handle, true
		cfg.Hooks.Flushed = func(string, []subscriber.Result, time.Duration) { took = time.Since(began) }
		err := rig.Subscribe(ctx, pool, cfg)
		return took, errors.Join(err, context.Cause(ctx))
	}
}
