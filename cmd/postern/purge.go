package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/cmd/postern/internal/human"
)

func newPurgeCommand(a *app) *cobra.Command {
	var yes bool
	cmd := &cobra.Command{
		Use:   "purge QUEUE",
		Short: "Delete a queue's waiting messages",
		Long: `Delete a queue's waiting messages for good, scheduled and retrying ones included.
Leased messages and dead letters stay. It says how many there are, and asks.`,
		Example:           "  postern purge orders\n  postern purge scratch --yes",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: a.completeQueues,
		RunE: a.withBroker(allQueues, func(cmd *cobra.Command, args []string, b *broker.Broker) error {
			if !yes {
				status, err := b.Status(cmd.Context(), args[0])
				if err != nil {
					return err
				}
				waiting := waitingIn(status.Queues[0])
				amount := human.Count(int(waiting.N), "waiting message")
				if waiting.Estimate {
					amount = "about " + amount
				} else if waiting.N == 0 {
					fmt.Fprintf(cmd.OutOrStdout(), "Queue %q has no waiting messages.\n", args[0])
					return nil
				}
				if err := confirm(cmd, fmt.Sprintf("Queue %q has %s. Delete them, and any that arrive before you answer?", args[0], amount)); err != nil {
					return err
				}
			}
			purged, err := b.Purge(cmd.Context(), args[0])
			return reportCount(cmd, "Deleted", purged, "message", err)
		}),
	}
	addYesFlag(cmd, &yes)
	return cmd
}

func waitingIn(q broker.QueueStatus) (total broker.Count) {
	for _, count := range []broker.Count{q.Ready, q.Scheduled, q.Retrying, q.Blocked} {
		total = broker.Count{N: total.N + count.N, Estimate: total.Estimate || count.Estimate}
	}
	return total
}

// reportCount says what work in batches did, also when it failed midway.
func reportCount(cmd *cobra.Command, verb string, n int64, noun string, err error) error {
	if err == nil || n > 0 {
		fmt.Fprintf(cmd.OutOrStdout(), "%s %s.\n", verb, human.Count(int(n), noun))
	}
	return err
}
