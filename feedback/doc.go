// Package feedback makes the relay's decisions: what to report upstream, how to
// move the upstream slot's xmin, what may be trimmed, when a takeover may end, which feed
// serves a position, what a slot's gate and the failover guard let through, who may go on
// after a fork, the next step for a slot's copy on a standby, and a relay's role in a pair.
//
// Every function is pure. State and the time go in and a decision comes out; the
// caller does the I/O. Throughout, a zero LSN or transaction ID is "no claim".
package feedback
