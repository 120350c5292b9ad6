package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/cmd/postern/internal/human"
)

func newDeadCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "dead",
		Short:   "List, show, add, redrive or purge dead letters",
		Example: "  postern dead list orders\n  postern dead redrive orders --error timeout",
	}
	cmd.AddCommand(newDeadListCommand(a), newDeadShowCommand(a), newDeadAddCommand(a), newDeadRedriveCommand(a), newDeadPurgeCommand(a))
	return cmd
}

// addDeadFilter fills filter from cmd's flags and its arguments, [QUEUE [ID...]].
// A command that changes dead letters does not take no filter to mean all of them.
func (a *app) addDeadFilter(cmd *cobra.Command, filter *broker.DeadFilter, changes bool) {
	flags, all := cmd.Flags(), !changes
	flags.StringArrayVar(&filter.IDs, "id", nil, "only the message with this `id`; may be repeated")
	flags.Var((*ageFlag)(&filter.OlderThan), "older-than", "only those that died longer ago, such as 90m or 7d")
	flags.Var((*ageFlag)(&filter.NewerThan), "newer-than", "only those that died more recently")
	flags.StringVar(&filter.ErrorContains, "error", "", "only those whose error holds this `text`, in any case")
	if changes {
		flags.BoolVar(&all, "all", false, "take every queue's dead letters when nothing narrows them")
	}
	cmd.ValidArgsFunction = a.completeQueues
	cmd.Args = func(_ *cobra.Command, args []string) error {
		// An unset shell variable must not widen the selection.
		if slices.Contains(args, "") || flags.Changed("error") && filter.ErrorContains == "" {
			return errors.New("a queue, an id or --error is empty")
		}
		if len(args) > 0 {
			filter.Queue, filter.IDs = args[0], append(filter.IDs, args[1:]...)
		}
		if !all && len(args) == 0 && !slices.ContainsFunc([]string{"id", "older-than", "newer-than", "error"}, flags.Changed) {
			return errors.New("name a queue, give a filter, or pass --all")
		}
		return nil
	}
}

// ageFlag is a positive duration that may be given in days.
type ageFlag time.Duration

func (f *ageFlag) Type() string { return "age" }

func (f *ageFlag) String() string {
	if *f == 0 {
		return ""
	}
	return time.Duration(*f).String()
}

func (f *ageFlag) Set(text string) error {
	if days, err := strconv.ParseFloat(strings.TrimSuffix(text, "d"), 64); err == nil && strings.HasSuffix(text, "d") {
		text = fmt.Sprintf("%fh", 24*days)
	}
	age, err := time.ParseDuration(text)
	if err != nil || age <= 0 {
		return errors.New("write a positive age with its unit, such as 90s, 15m, 12h or 7d")
	}
	*f = ageFlag(age)
	return nil
}

func newDeadRedriveCommand(a *app) *cobra.Command {
	var filter broker.DeadFilter
	cmd := &cobra.Command{
		Use:   "redrive [QUEUE [ID...]]",
		Short: "Put dead letters back in their queue",
		Long: `Put dead letters back in their queue, with the same id and a full set of attempts.
One that holds its key goes first in that key; the others go to the back.`,
		Example: "  postern dead redrive orders order-17\n  postern dead redrive orders --error timeout --newer-than 2h",
		RunE: a.withBroker(queueThenIDs, func(cmd *cobra.Command, _ []string, b *broker.Broker) error {
			redriven, err := b.Redrive(cmd.Context(), filter)
			if err == nil && redriven == 0 && filter.IDs != nil {
				return errNoDeadLetter
			}
			return reportCount(cmd, "Redrove", redriven, "dead letter", err)
		}),
	}
	a.addDeadFilter(cmd, &filter, true)
	return cmd
}

var errNoDeadLetter = errors.New("there is no such dead letter; 'postern dead list' shows those there are")

func newDeadPurgeCommand(a *app) *cobra.Command {
	var (
		filter broker.DeadFilter
		yes    bool
	)
	cmd := &cobra.Command{
		Use:     "purge [QUEUE [ID...]]",
		Short:   "Delete dead letters",
		Long:    "Delete dead letters for good, and free the keys that they hold. It says how many match, and asks.",
		Example: "  postern dead purge orders order-17\n  postern dead purge --older-than 30d --yes",
		RunE: a.withBroker(queueThenIDs, func(cmd *cobra.Command, _ []string, b *broker.Broker) error {
			if !yes {
				counted := time.Now()
				count, err := b.CountDead(cmd.Context(), filter)
				if err != nil || count == 0 {
					return reportCount(cmd, "Deleted", 0, "dead letter", err)
				}
				if err := confirm(cmd, fmt.Sprintf("Delete %s?", human.Count(int(count), "dead letter"))); err != nil {
					return err
				}
				// The answer does not cover what has died, or come of age, since the question.
				filter.OlderThan += time.Since(counted)
				if filter.NewerThan > 0 {
					filter.NewerThan += time.Since(counted)
				}
			}
			pruned, err := b.PruneDead(cmd.Context(), filter)
			return reportCount(cmd, "Deleted", pruned, "dead letter", err)
		}),
	}
	a.addDeadFilter(cmd, &filter, true)
	addYesFlag(cmd, &yes)
	return cmd
}
