package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/postern-outbox/postern/broker"
	"github.com/postern-outbox/postern/internal/schema"
	"github.com/postern-outbox/postern/internal/store/admin"
	"github.com/postern-outbox/postern/outbox"
)

// queueArgs picks the queues' names from a command's arguments.
type queueArgs func(args []string) []string

func allQueues(args []string) []string { return args }

func queueThenIDs(args []string) []string { return args[:min(len(args), 1)] }

// withBroker makes the RunE of a command that administers an outbox.
func (a *app) withBroker(queues queueArgs, run func(cmd *cobra.Command, args []string, b *broker.Broker) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		pool, err := a.connectMigrated(cmd.Context())
		if err != nil {
			return err
		}
		defer pool.Close()
		b, err := broker.New(pool, broker.Config{Schema: a.schema, Logger: a.log})
		if err != nil {
			return err
		}
		a.hintAtQueues(cmd, pool, queues(args))
		if err = run(cmd, args, b); errors.Is(err, outbox.ErrInvalid) {
			return usageError{err}
		}
		return err
	}
}

// hintAtQueues warns of names that were probably not meant as queues. It leaves
// errors to the command, which meets them too.
func (a *app) hintAtQueues(cmd *cobra.Command, pool *pgxpool.Pool, queues []string) {
	name, err := schema.Parse(a.schema)
	if err != nil {
		return
	}
	for _, queue := range queues {
		if hint, _ := admin.New(pool, name).QueueHint(cmd.Context(), queue); hint != "" {
			fmt.Fprintln(cmd.ErrOrStderr(), "postern: hint:", safeToPrint(hint))
		}
	}
}

// completeQueues offers the queues that hold something.
func (a *app) completeQueues(cmd *cobra.Command, args []string, _ string) (names []string, _ cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(cmd.Context(), 2*time.Second)
	defer cancel()
	cmd.SetContext(ctx)
	list := a.withBroker(allQueues, func(_ *cobra.Command, _ []string, b *broker.Broker) error {
		status, err := b.Status(ctx)
		for _, q := range status.Queues {
			names = append(names, visible(q.Queue))
		}
		return err
	})
	if len(args) == 0 {
		_ = list(cmd, nil) // a shell has no place for the error
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func addYesFlag(cmd *cobra.Command, yes *bool) {
	cmd.Flags().BoolVarP(yes, "yes", "y", false, "do not ask")
}

// confirm asks on stderr, and returns an error unless the answer is yes.
func confirm(cmd *cobra.Command, question string) error {
	fmt.Fprintf(cmd.ErrOrStderr(), "%s [y/N] ", question)
	answers := make(chan string, 1)
	go func() { // a read from stdin cannot be interrupted
		line, _ := bufio.NewReader(io.LimitReader(cmd.InOrStdin(), 1024)).ReadString('\n')
		answers <- line
	}()
	var answer string
	select {
	case answer = <-answers:
	case <-cmd.Context().Done():
	}
	if !isTerminal(cmd.InOrStdin()) || !strings.HasSuffix(answer, "\n") {
		fmt.Fprintln(cmd.ErrOrStderr())
	}
	if answer = strings.ToLower(strings.TrimSpace(answer)); answer == "y" || answer == "yes" {
		return nil
	}
	return errors.New("nothing was deleted; answer y, or pass --yes")
}

// visible writes out the characters of users' text that a terminal would obey or hide.
func visible(text string) string { return escapeUnless(text, "") }

// visibleLines is visible, but keeps line breaks and tabs.
func visibleLines(text string) string { return escapeUnless(text, "\n\t") }

func escapeUnless(text, kept string) string {
	var b strings.Builder
	for _, r := range text {
		if strconv.IsGraphic(r) || strings.ContainsRune(kept, r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// printJSON writes one line. It also escapes what encoding/json leaves for a terminal to obey.
func printJSON(out io.Writer, value any) error {
	var raw, escaped strings.Builder
	encoder := json.NewEncoder(&raw)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	for _, r := range raw.String() {
		if r >= 0x7f && r <= 0xffff && !strconv.IsGraphic(r) {
			fmt.Fprintf(&escaped, `\u%04x`, r)
		} else {
			escaped.WriteRune(r)
		}
	}
	_, err := io.WriteString(out, escaped.String())
	return err
}

// shortAge writes an age with two units at most.
func shortAge(age time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case age < time.Second:
		return fmt.Sprintf("%dms", max(age, 0).Milliseconds())
	case age < time.Hour:
		return age.Truncate(time.Second).String()
	case age < day:
		return fmt.Sprintf("%dh%dm", age/time.Hour, age%time.Hour/time.Minute)
	}
	return fmt.Sprintf("%dd%dh", age/day, age%day/time.Hour)
}
