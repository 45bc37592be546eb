// Package protocol holds the bytes of PostgreSQL's replication protocol: message
// framing, start-up packets, replication commands, stream messages, timeline
// histories and errors with an SQLSTATE.
//
// It keeps no state beyond a Reader's buffer. Encoders append to the caller's
// buffer. Decoders take untrusted input: they return an error and never panic.
package protocol
