package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/postern-outbox/postern/broker"
)

func newUnbindCommand(a *app) *cobra.Command {
	var binding broker.Binding
	cmd := &cobra.Command{
		Use:               "unbind FROM TO",
		Short:             "Remove a binding",
		Long:              "Remove the binding with these queues and this subject pattern. The copies that it has made stay.",
		Example:           "  postern unbind orders billing --subject 'order.*.paid'",
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: a.completeQueues,
		RunE: a.withBroker(allQueues, func(cmd *cobra.Command, args []string, b *broker.Broker) error {
			binding.From, binding.To = args[0], args[1]
			err := b.Unbind(cmd.Context(), binding)
			if errors.Is(err, broker.ErrNoBinding) {
				return fmt.Errorf("%w; --subject must be the same too, and 'postern bind' lists them", err)
			}
			if err == nil {
				fmt.Fprintf(cmd.OutOrStdout(), "Removed the binding from %q to %q.\n", binding.From, binding.To)
			}
			return err
		}),
	}
	cmd.Flags().StringVar(&binding.Subject, "subject", "", "the binding's subject `pattern`")
	cmd.Flags().BoolVar(&binding.Move, "move", false, "has no effect, so that the arguments of bind undo it")
	return cmd
}
