package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/postern-outbox/postern/broker"
)

func newResumeCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use:               "resume QUEUE",
		Short:             "Let a paused queue's delivery go on",
		Example:           "  postern resume orders",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: a.completeQueues,
		RunE: a.withBroker(allQueues, func(cmd *cobra.Command, args []string, b *broker.Broker) error {
			status, err := b.Status(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			if !status.Queues[0].Paused {
				fmt.Fprintf(cmd.OutOrStdout(), "Queue %q was not paused.\n", args[0])
				return nil
			}
			if err := b.Resume(cmd.Context(), args[0]); err != nil {
				return err
			}
			fmt.Fprintf(cmd.OutOrStdout(), "Resumed queue %q.\n", args[0])
			return nil
		}),
	}
}
