// Package feedback makes the relay's decisions: what to report upstream, how to
// move the upstream slot's xmin, what may be trimmed, when a takeover may end, and what
// a slot's gate lets through.
//
// Every function is pure. State and the time go in and a decision comes out; the
// caller does the I/O. Throughout, a zero LSN or transaction ID is "no claim".
package feedback
