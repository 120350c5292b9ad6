package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/postern-outbox/postern/broker"
)

func newPauseCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use:   "pause QUEUE",
		Short: "Stop a queue's delivery in every process",
		Long: `Stop every subscriber and relay from leasing a queue's messages, until it is
resumed. Those already leased are still handled, and publishing goes on.`,
		Example:           "  postern pause orders",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: a.completeQueues,
		RunE: a.withBroker(allQueues, func(cmd *cobra.Command, args []string, b *broker.Broker) error {
			if err := b.Pause(cmd.Context(), args[0]); err != nil {
				return err
			}
			// The counts show a misspelt name for what it is.
			status, err := b.Status(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			q := status.Queues[0]
			fmt.Fprintf(cmd.OutOrStdout(), "Queue %q is paused, with %s ready and %s leased.\n", q.Queue, q.Ready, q.Leased)
			return nil
		}),
	}
}
