// Postern is the command line of the Postern outbox broker: it migrates the
// schema, publishes, relays, and shows and repairs queues.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"strings"
	"syscall"
	"time"
	"unicode"
)

const (
	exitOK      = 0
	exitFailure = 1
	exitUsage   = 2
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// The first signal asks for an orderly end, and a later one is not caught.
	// Wrappers such as timeout(1) deliver a signal twice, hence the second's grace.
	context.AfterFunc(ctx, func() { time.AfterFunc(time.Second, stop) })
	os.Exit(run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

// run executes one command line and returns its exit code.
func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	a := &app{}
	root := newRootCommand(a, stdin, stdout, stderr)
	root.SetArgs(append([]string{}, args...)) // given nil, cobra would read os.Args
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return exitOK
	}
	if errors.Is(err, errReported) {
		return exitFailure
	}
	message := err.Error()
	if ctx.Err() != nil {
		message = strings.ReplaceAll(message, context.Canceled.Error(), "interrupted")
	}
	fmt.Fprintln(stderr, "postern:", safeToPrint(strings.TrimSpace(message)))
	if _, isUsage := errors.AsType[usageError](err); isUsage || !a.started {
		fmt.Fprintf(stderr, "See '%s --help'.\n", cmd.CommandPath())
		return exitUsage
	}
	return exitFailure
}

// errReported fails a command whose output has already said why.
var errReported = errors.New("failed")

// usageError is a mistake in the command line, rather than a failure to carry it out.
type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

var (
	urlCredentials  = regexp.MustCompile(`://\S*@`)
	secretParameter = regexp.MustCompile(`(?i)((?:password|secret|secret_key|token)=)[^\s&"]+`)
)

// safeToPrint is the last guard for an error that quotes the user's input: it
// hides credentials, and disarms characters that a terminal would obey.
func safeToPrint(message string) string {
	message = urlCredentials.ReplaceAllStringFunc(message, func(match string) string {
		if match == "://USER:PASSWORD@" { // the placeholder in our own hints
			return match
		}
		return "://xxxxx@"
	})
	message = secretParameter.ReplaceAllString(message, "${1}xxxxx")
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return unicode.ReplacementChar
		}
		return r
	}, message)
}
