// Package promises holds no code, only the tests that hold the whole library to
// its promises through the public API: a model checked against random histories,
// and a bank whose subscribers are killed.
package promises
