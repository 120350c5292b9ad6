package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/cmd/postern/internal/human"
	"github.com/postern-outbox/postern/cmd/postern/internal/view"
)

func newDeadListCommand(a *app) *cobra.Command {
	var (
		filter broker.DeadFilter
		limit  uint
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:     "list [QUEUE [ID...]]",
		Short:   "List dead letters, by queue and in publishing order",
		Example: "  postern dead list\n  postern dead list orders --newer-than 1h --limit 0 --json | jq -r .error | sort | uniq -c",
		RunE: a.withBroker(queueThenIDs, func(cmd *cobra.Command, _ []string, b *broker.Broker) (err error) {
			const rowsPerFlush = 1000
			table, listed := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0), uint(0)
			for letter, err := range b.ListDead(cmd.Context(), filter) {
				if err != nil {
					return errors.Join(err, table.Flush())
				}
				if listed++; limit > 0 && listed > limit {
					defer fmt.Fprintf(cmd.ErrOrStderr(), "There are more than %d: pass --limit 0 for all of them.\n", limit)
					break
				}
				if asJSON {
					if err := printJSON(cmd.OutOrStdout(), view.OfDeadLetter(letter)); err != nil {
						return err
					}
					continue
				}
				if listed == 1 {
					fmt.Fprintln(table, "QUEUE\tID\tKEY\tDIED\tATTEMPTS\tERROR")
				}
				fmt.Fprintf(table, "%s\t%s\t%.40s\t%s ago\t%d\t%.120s\n", visible(letter.Queue), visible(letter.ID), cmp.Or(visible(letter.Key), "-"),
					shortAge(time.Since(letter.DiedAt)), letter.Attempts, visible(letter.Error))
				if listed%rowsPerFlush == 0 {
					if err := table.Flush(); err != nil {
						return err
					}
				}
			}
			if listed == 0 && !asJSON {
				fmt.Fprintln(table, "No dead letters match.")
			}
			return table.Flush()
		}),
	}
	a.addDeadFilter(cmd, &filter, false)
	cmd.Flags().UintVar(&limit, "limit", 100, "list at most this `many`; 0 for all")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print a line of JSON for each")
	return cmd
}

func newDeadShowCommand(a *app) *cobra.Command {
	var asJSON, payloadOnly bool
	allButID := func(args []string) []string { return args[:len(args)-1] }
	cmd := &cobra.Command{
		Use:               "show [QUEUE] ID",
		Short:             "Show a dead letter with its error and payload",
		Long:              "Show a dead letter with its error and payload. Several can have one id, as the copies that bindings make do.",
		Example:           "  postern dead show orders order-17\n  postern dead show orders order-17 --payload > payload.bin",
		Args:              cobra.RangeArgs(1, 2),
		ValidArgsFunction: a.completeQueues,
		RunE: a.withBroker(allButID, func(cmd *cobra.Command, args []string, b *broker.Broker) error {
			filter, out, shown := broker.DeadFilter{IDs: args[len(args)-1:]}, cmd.OutOrStdout(), 0
			if len(args) == 2 {
				filter.Queue = args[0]
			}
			for letter, err := range b.ReadDead(cmd.Context(), filter) {
				switch shown++; {
				case err != nil:
				case asJSON:
					err = printJSON(out, view.OfDeadLetter(letter))
				case !payloadOnly:
					err = printDeadLetter(out, view.OfDeadLetter(letter))
				case shown > 1:
					err = errors.New("several dead letters have this id, and only the first was written; name the queue, or use --json")
				case isTerminal(out):
					_, err = fmt.Fprintln(out, visibleLines(string(letter.Payload)))
				default:
					_, err = out.Write(letter.Payload)
				}
				if err != nil {
					return err
				}
			}
			if shown == 0 {
				return errNoDeadLetter
			}
			return nil
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print a line of JSON for each")
	cmd.Flags().BoolVar(&payloadOnly, "payload", false, "print only the payload, byte for byte unless on a terminal")
	cmd.MarkFlagsMutuallyExclusive("json", "payload")
	return cmd
}

func printDeadLetter(out io.Writer, letter view.DeadLetter) error {
	field := func(name, value string) {
		if value != "" {
			fmt.Fprintf(out, "%-10s %s\n", name+":", visible(value))
		}
	}
	field("Queue", letter.Queue)
	field("Id", letter.ID)
	field("Subject", letter.Subject)
	field("Key", letter.Key)
	if letter.HoldsKey {
		field("Holds key", "yes, until it is redriven or purged")
	}
	for _, name := range slices.Sorted(maps.Keys(letter.Headers)) {
		field("Header", name+": "+letter.Headers[name])
	}
	field("Published", letter.PublishedAt.Format(time.RFC3339))
	field("Died", letter.DiedAt.Format(time.RFC3339)+", after "+human.Count(letter.Attempts, "attempt"))
	field("Error", letter.Error)
	field("Payload", human.Count(letter.PayloadBytes, "byte")+", as "+letter.Encoding)
	_, err := fmt.Fprintf(out, "\n%s\n", visibleLines(*letter.Payload))
	return err
}
