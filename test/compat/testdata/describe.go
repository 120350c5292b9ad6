package main

// The tests add this file to cmd/postern when they build it, because --help
// shows neither the types of flags nor what is hidden.

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func init() {
	if len(os.Args) == 2 && os.Args[1] == "__describe" {
		root := newRootCommand(&app{}, nil, io.Discard, io.Discard)
		root.InitDefaultVersionFlag()
		describeForCompat(root)
		os.Exit(0)
	}
}

func describeForCompat(cmd *cobra.Command) {
	path := cmd.CommandPath()
	fmt.Printf("%s is a command\n", path)
	for _, alias := range cmd.Aliases {
		fmt.Printf("%s has the alias %s\n", path, alias)
	}
	for n := range 4 {
		if cmd.Runnable() && cmd.ValidateArgs(slices.Repeat([]string{"a"}, n)) == nil {
			fmt.Printf("%s takes %d arguments\n", path, n)
		}
	}
	if cmd.ValidateRequiredFlags() == nil {
		fmt.Printf("%s requires no flag\n", path)
	}
	describe := func(f *pflag.Flag) {
		fmt.Printf("%s --%s has the type %s\n", path, f.Name, f.Value.Type())
		fmt.Printf("%s --%s defaults to %q\n", path, f.Name, f.DefValue)
		if f.Shorthand != "" {
			fmt.Printf("%s --%s has the shorthand -%s\n", path, f.Name, f.Shorthand)
		}
		if f.Value.Set("no such choice") == nil {
			return
		}
		// A flag that takes one of several words lists them in its usage.
		for _, word := range regexp.MustCompile(`[a-z_]{3,}`).FindAllString(f.Usage, -1) {
			if f.Value.Type() != "bool" && f.Value.Set(word) == nil {
				fmt.Printf("%s --%s takes %s\n", path, f.Name, word)
			}
		}
	}
	cmd.LocalFlags().VisitAll(describe)
	cmd.InheritedFlags().VisitAll(describe)
	for _, sub := range cmd.Commands() {
		describeForCompat(sub)
	}
}
