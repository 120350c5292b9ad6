// Package compat holds this tree to what has been released: the programs'
// interfaces, the stored data, and a rolling upgrade. Its tests have the build
// tag compat, and "just compat" runs them.
//
// Each release is built from the repository's history and asked what it offers,
// so there is no list of flags or functions to maintain. After a release, add
// its commit to the table in builds_test.go.
package compat
