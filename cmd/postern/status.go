package main

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/cmd/postern/internal/view"
)

func newStatusCommand(a *app) *cobra.Command {
	var (
		asJSON, watch bool
		interval      time.Duration
	)
	cmd := &cobra.Command{
		Use:   "status [QUEUE...]",
		Short: "Count the messages of each queue",
		Long: `Count the messages of the named queues, or of every queue that holds something.

  ready      could be leased now
  leased     in a subscriber's hands
  scheduled  waiting for their time
  retrying   failed, and waiting out their backoff
  blocked    waiting behind another message of their key
  dead       dead letters
  oldest     the age of the oldest message that is neither scheduled nor dead

For a queue with failed messages, a line below the table has the last error.
A long queue is sampled rather than read, and a count that is an estimate starts with ~.`,
		Example:           "  postern status\n  postern status orders --watch\n  postern status --json | jq '.queues[] | select(.dead > 0)'",
		ValidArgsFunction: a.completeQueues,
		PreRunE: func(*cobra.Command, []string) error {
			if interval < 100*time.Millisecond {
				return usagef("--interval is %s: the minimum is 100ms", interval)
			}
			return nil
		},
		RunE: a.withBroker(allQueues, func(cmd *cobra.Command, queues []string, b *broker.Broker) error {
			ctx, out := cmd.Context(), cmd.OutOrStdout()
			for first := true; ; first = false {
				status, err := b.Status(ctx, queues...)
				switch {
				case watch && ctx.Err() != nil:
					return nil
				case err != nil && !first:
					a.log.Warn("trying again", "error", err)
					err = nil
				case err != nil:
				case asJSON:
					err = printJSON(out, view.OfStatus(status))
				default:
					err = printStatus(out, status, watch)
				}
				if err != nil || !watch {
					return err
				}
				select {
				case <-ctx.Done():
					return nil
				case <-time.After(interval):
				}
			}
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON; with --watch, a line each time")
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "refresh until interrupted")
	cmd.Flags().DurationVar(&interval, "interval", 2*time.Second, "time between refreshes")
	return cmd
}

// printStatus writes all at once, so that a refresh does not flicker.
func printStatus(out io.Writer, status broker.Status, watch bool) error {
	var page bytes.Buffer
	if watch {
		if isTerminal(out) {
			page.WriteString("\x1b[H\x1b[2J")
		}
		fmt.Fprintln(&page, time.Now().Format(time.DateTime))
	}
	table, estimates := tabwriter.NewWriter(&page, 0, 0, 2, ' ', 0), false
	if len(status.Queues) == 0 {
		fmt.Fprintln(&page, "Every queue is empty.")
	} else {
		fmt.Fprintln(table, "QUEUE\tREADY\tLEASED\tSCHEDULED\tRETRYING\tBLOCKED\tDEAD\tOLDEST\tPAUSED")
	}
	for _, q := range status.Queues {
		cells := []string{visible(q.Queue)}
		for _, count := range []broker.Count{q.Ready, q.Leased, q.Scheduled, q.Retrying, q.Blocked, q.Dead} {
			cells, estimates = append(cells, count.String()), estimates || count.Estimate
		}
		oldest, paused := "-", "no"
		if q.OldestAge > 0 {
			oldest = shortAge(q.OldestAge)
		}
		if q.Paused {
			paused = "yes"
		}
		fmt.Fprintln(table, strings.Join(append(cells, oldest, paused), "\t"))
	}
	if err := table.Flush(); err != nil {
		return err
	}
	for _, q := range status.Queues {
		if q.LastError != "" {
			fmt.Fprintf(&page, "Queue %q has been failing for %s. The last error, of message %q, %s ago: %.300s\n",
				q.Queue, shortAge(q.FailingFor), q.LastFailedID, shortAge(q.SinceLastError), visible(q.LastError))
		}
	}
	if estimates {
		fmt.Fprintln(&page, "~ marks an estimate.")
	}
	if status.Truncated {
		fmt.Fprintln(&page, "There are more queues: name them to see them.")
	}
	_, err := page.WriteTo(out)
	return err
}
