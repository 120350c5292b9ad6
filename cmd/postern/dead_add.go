package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/cmd/postern/internal/human"
)

func newDeadAddCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use:   "add QUEUE ID",
		Short: "Set one waiting message aside as a dead letter",
		Long: `Set one ready, scheduled, retrying or blocked message aside as a dead letter. The
messages behind it in its key go on at once, and 'postern dead redrive' brings it back.

Of several messages with the id, it takes the oldest that has failed, or else the
oldest. It waits 5 s for a message that is leased. It reads through the whole queue.`,
		Example:           "  postern dead add orders order-17",
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: a.completeQueues,
		RunE: a.withBroker(queueThenIDs, func(cmd *cobra.Command, args []string, b *broker.Broker) error {
			queue, id := args[0], args[1]
			others, err := b.AddDead(cmd.Context(), queue, id)
			switch {
			case errors.Is(err, broker.ErrNoMessage):
				return fmt.Errorf("%w; it may have been delivered, or be in 'postern dead list' already", err)
			case errors.Is(err, broker.ErrLeased):
				return fmt.Errorf("%w; stop further deliveries with 'postern pause', and try again when this one has ended", err)
			case err != nil:
				return err
			}
			fmt.Fprintf(cmd.OutOrStdout(), "Set message %q of queue %q aside as a dead letter.\n", id, queue)
			if others > 0 {
				fmt.Fprintf(cmd.OutOrStdout(), "The queue still has %s with this id: run this again for the next.\n", human.Count(others, "other message"))
			}
			return nil
		}),
	}
}
