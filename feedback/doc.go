// Package feedback makes the relay's decisions:
//
//   - The life cycles of a slot, a feed and the relay's role. Each has named states and one table of transitions.
//   - What to report upstream, and how to move the upstream slot's xmin.
//   - What may be trimmed, and who must wait or be evicted when the spool is full.
//   - Which feed serves a position, and whether a server continues a feed.
//   - What a slot's gate and the failover guard let through, and who may go on after a fork.
//   - Which host is the primary, and the next step for a slot's copy on a standby.
//
// A feed is the relay's log of one logical stream from the upstream, and an item is a transaction in it, or a logical
// message outside one. A slot's route says which feeds serve the slot, and a leg is the part of a route that lies on
// an earlier feed. A namesake is the upstream's slot of the same name as a slot in the relay.
//
// Every function is pure. State and the time go in and a decision comes out; the caller does the I/O. Throughout, a
// zero LSN or transaction ID means that there is none, so it claims nothing.
package feedback
