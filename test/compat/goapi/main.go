// Goapi prints the incompatible changes between the public packages of two
// copies of a module, and exits 1 if there are any.
//
//	goapi OLD_FOLDER NEW_FOLDER
//
// It is a module of its own to keep its dependencies out of Postern's.
package main

import (
	"fmt"
	"log"
	"os"
	"regexp"
	"strings"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"
)

// private matches the packages that are no API, by their path within the module.
var private = regexp.MustCompile(`^/(test|examples|benchmarks)(/|$)|/internal(/|$)`)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: goapi OLD_FOLDER NEW_FOLDER")
	}
	before, err := load(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	after, err := load(os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	broken := false
	for _, change := range apidiff.ModuleChanges(before, after).Changes {
		if !change.Compatible {
			fmt.Println(change.Message)
			broken = true
		}
	}
	if broken {
		os.Exit(1)
	}
	fmt.Printf("%d packages are compatible\n", len(before.Packages))
}

func load(dir string) (*apidiff.Module, error) {
	// Types take a compilation, so they are loaded for the public packages alone.
	all, err := packages.Load(&packages.Config{Dir: dir, Mode: packages.NeedName | packages.NeedModule}, "./...")
	if err != nil {
		return nil, fmt.Errorf("list the packages of %s: %w", dir, err)
	}
	var (
		module apidiff.Module
		public []string
	)
	for _, p := range all {
		if p.Module != nil && p.Name != "main" && !private.MatchString(strings.TrimPrefix(p.PkgPath, p.Module.Path)) {
			module.Path, public = p.Module.Path, append(public, p.PkgPath)
		}
	}
	if len(public) == 0 {
		return nil, fmt.Errorf("%s has no public package", dir)
	}
	typed, err := packages.Load(&packages.Config{Dir: dir, Mode: packages.NeedName | packages.NeedTypes}, public...)
	if err != nil {
		return nil, fmt.Errorf("load the packages of %s: %w", dir, err)
	}
	if packages.PrintErrors(typed) > 0 {
		return nil, fmt.Errorf("%s does not compile", dir)
	}
	for _, p := range typed {
		module.Packages = append(module.Packages, p.Types)
	}
	return &module, nil
}
