// Package wal keeps the relay's log of physical WAL, in a Pebble database that has nothing else. A Writer appends to
// the Log, and any number of readers go by its immutable Views.
//
// # Format
//
// Each value is a chunk: up to 128 KiB of WAL that lies within one segment and ends
// on a page boundary or where an upstream message ended. Its key, big-endian:
//
//	+--------------+---------------+-------------------------------+
//	| timeline (4) | first LSN (8) | received, Unix microsecs. (8) |
//	+--------------+---------------+-------------------------------+
//
// The timeline is the newest one that the relay knew when it wrote the chunk, not
// always the one that the bytes came from. So keys only ever grow, even when the log
// is cut back to a fork: nothing is compacted, and what lay
// past the fork stays set aside under its old keys. The catalog lists the branches,
// that is, from which LSN on which key timeline counts. The time serves retention,
// and stands in the key so that a value can go from the socket to a table uncopied.
//
// The log's end is not stored: it is the end of the last chunk. Its start is in the
// catalog, and moves there before chunks are removed.
//
// A trim can leave remnants: stretches before the start, which the catalog lists too. They are for
// consumers that get the WAL between a remnant and the start from the upstream.
//
// With an archive the database is a cache of the log's newest part. A view then also has what the archive has from
// before that, and reads it from there.
//
// Invariants:
//   - The chunks in [start, end), and those in a remnant, have no gap, before and after any crash.
//     Every batch is synced, and batches and tables become durable strictly in order.
//   - A reader sees a chunk only once it is synced. Pebble shows it earlier, so
//     readers go by a View.
//   - The segment with the last chunk is never trimmed.
package wal
