//go:build linux

package main

import (
	"fmt"
	"os"
	"strings"
)

// aroundSection returns a page up to and from the markers of a section, markers included.
func aroundSection(path, section string) (before, after string, err error) {
	page, err := os.ReadFile(path)
	if err != nil {
		return "", "", err
	}
	begin, end := "<!-- "+section+":begin -->", "<!-- "+section+":end -->"
	before, rest, _ := strings.Cut(string(page), begin)
	_, after, found := strings.Cut(rest, end)
	if !found {
		return "", "", fmt.Errorf("%s needs %s and then %s, to say where the table goes", path, begin, end)
	}
	return before + begin, end + after, nil
}

// replaceSection puts text between a section's markers, and leaves the rest of the page as it is.
func replaceSection(path, section, text string) error {
	before, after, err := aroundSection(path, section)
	if err != nil {
		return err
	}
	return os.WriteFile(path, []byte(before+"\n\n"+text+"\n"+after), 0o644)
}
