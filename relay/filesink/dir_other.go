//go:build !unix

package filesink

// Windows cannot sync a directory.
func syncDir(string) error { return nil }

// Only a write would tell here.
func writable(string) error { return nil }
