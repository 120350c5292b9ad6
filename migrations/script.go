package migrations

import (
	"fmt"
	"io/fs"
	"strings"
)

// UpSQL returns what [Up] would run on a schema at version from (0 if it is not
// installed), for another migration tool to apply. The script records the
// version, and must run in one transaction.
func UpSQL(cfg Config, from int) (string, error) {
	p, err := cfg.plan()
	if err != nil {
		return "", err
	}
	if from < 0 || from >= latest {
		return "", fmt.Errorf("there is no migration after version %d: the latest is %d, and 0 stands for an empty database", from, latest)
	}
	parts := []string{p.lockTimeoutSQL(), createSchemaSQL, createVersionTableSQL}
	for version := from + 1; version <= latest; version++ {
		sql, err := readMigration(version, "up")
		if err != nil {
			return "", err
		}
		parts = append(parts, p.withLockTimeout(sql), fmt.Sprintf(recordVersionSQL, version))
	}
	return p.render(strings.Join(append(parts, functionsSQL(), mendSequenceSQL(false, pagesUnderLock)), "\n")), nil
}

// DownSQL returns what [Down] would run on a schema at the latest version. The
// script must run in one transaction.
func DownSQL(cfg DownConfig) (string, error) {
	p, err := Config{Schema: cfg.Schema, LockTimeout: cfg.LockTimeout}.plan()
	if err != nil {
		return "", err
	}
	parts := []string{p.lockTimeoutSQL()}
	if !cfg.Force {
		parts = append(parts, refuseUnlessEmptySQL)
	}
	parts = append(parts, dropFunctionsSQL())
	for version := latest; version > 0; version-- {
		sql, err := readMigration(version, "down")
		if err != nil {
			return "", err
		}
		parts = append(parts, p.withLockTimeout(sql))
	}
	return p.render(strings.Join(append(parts, dropVersionTableSQL), "\n")), nil
}

func readMigration(version int, direction string) (string, error) {
	paths, _ := fs.Glob(files, fmt.Sprintf("sql/%d_*.%s.sql", version, direction))
	if len(paths) != 1 {
		return "", fmt.Errorf("found %d files for migration %d %s", len(paths), version, direction)
	}
	sql, err := files.ReadFile(paths[0])
	return string(sql), err
}
