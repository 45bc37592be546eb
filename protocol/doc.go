// Package protocol encodes and decodes PostgreSQL's replication protocol: message framing,
// start-up packets, replication commands, stream messages, pgoutput and its options, timeline
// histories, the names of WAL files, a lexer of SQL, and errors with an SQLSTATE.
//
// Invariants:
//   - It keeps no state beyond a Reader's buffer.
//   - Encoders append to the caller's buffer.
//   - Decoders take untrusted input: they return an error and never panic. A function
//     that asks for a valid pgoutput message needs one of its kind that ParseOutput has accepted.
package protocol
