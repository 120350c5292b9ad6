//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"time"
)

// strain is how hard the machine worked for a while. It tells a slow Postern from a slow machine.
type strain struct {
	// stall is the most by which the harness overslept a short pause.
	stall time.Duration
	// load is the load average of the last minute, at the end.
	load float64
	// The shares of the cores' time, in percent.
	busy, waitingForDisk, stolen int
}

func (s strain) String() string {
	return fmt.Sprintf("load %.1f, %d%% busy, %d%% waiting for disk, %d%% stolen, longest stall %.2f s",
		s.load, s.busy, s.waitingForDisk, s.stolen, s.stall.Seconds())
}

// watchMachine measures the strain until stop is called.
func watchMachine() (stop func() strain) {
	const nap = 20 * time.Millisecond
	ctx, cancel := context.WithCancel(context.Background())
	before, stalls := readCPU(), make(chan time.Duration)
	go func() {
		var longest time.Duration
		for ctx.Err() == nil {
			began := time.Now()
			pause(ctx, nap)
			longest = max(longest, time.Since(began)-nap)
		}
		stalls <- longest
	}()
	return func() strain {
		cancel()
		s, after := strain{stall: <-stalls}, readCPU()
		busy, disk, stolen := after.busy-before.busy, after.disk-before.disk, after.stolen-before.stolen
		total := max(busy+disk+stolen+after.idle-before.idle, 1)
		s.busy, s.waitingForDisk, s.stolen = 100*busy/total, 100*disk/total, 100*stolen/total
		average, _ := os.ReadFile("/proc/loadavg")
		_, _ = fmt.Sscan(string(average), &s.load)
		return s
	}
}

// cpuTicks is how all cores have spent their time. It is zero where /proc is hidden.
type cpuTicks struct{ busy, idle, disk, stolen int }

func readCPU() (t cpuTicks) {
	stat, _ := os.ReadFile("/proc/stat")
	var user, nice, system, irq, softIRQ int
	_, _ = fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d %d", &user, &nice, &system, &t.idle, &t.disk, &irq, &softIRQ, &t.stolen)
	t.busy = user + nice + system + irq + softIRQ
	return t
}
