// Package spool keeps the relay's durable state: the WAL log, the feeds' logs and
// the catalog.
//
// # Data directory, format 1
//
//	FORMAT     "1\n". Written last when a directory is set up.
//	LOCK       Locked by the one process that uses the directory.
//	catalog/   A small Pebble database of JSON records.
//	wal/       A Pebble database that holds nothing but WAL.
//	incoming/  Tables on their way into a log, and logs on their way out. Emptied at every start.
//	feeds/<n>/ A Pebble database for each feed.
//	ballast/   Empty files with preallocated space, which is given up on a full volume.
//	damaged/   Files that were found damaged, and replaced. Nothing reads them.
//	scratch    A link to the directory of a salvage that is running. Not the spool's concern.
//	admin.sock The running relay's socket for commands. Not the spool's concern.
//
// # Seals and twins
//
// Each database's directory has a file SEAL of 512 bytes, padded with zeros:
//
//	<name> <length> <CRC-32C of the file's first length bytes>\n  for each log and MANIFEST
//	<CRC-32C of the lines above>\n
//
// A missing or empty seal says nothing. twin-<name> is a copy of a MANIFEST, or of a log of the catalog.
//
// # The WAL log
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
// Invariants:
//   - The chunks in [start, end) have no gap, before and after any crash. Every
//     batch is synced, and batches and tables become durable strictly in order.
//   - A reader sees a chunk only once it is synced. Pebble shows it earlier, so
//     readers go by a View.
//   - The segment with the last chunk is never trimmed.
//
// # A feed's log
//
// An item is a transaction, or a logical message outside one. Each value is a block
// of about 64 KiB: any number of whole items, or one part of a single large item.
//
//	key   | from LSN (8) | part (4) |
//	value | entry ... | end LSN (8) | received, Unix microsecs. (8) |
//	entry | message size (uvarint) | data size (uvarint) | message LSN (8) | data |
//
// A block accounts for the positions [from, end), and the next one starts at its end,
// so a gap shows. End is zero in every part but the last. A block without entries
// records an idle position. A message's own LSN orders nothing: those repeat and go
// backwards. A message over 1 MiB is cut into entries, of which only the first has a
// message size.
//
// Each transaction has the Type and Relation messages of every table that it changes,
// before the first change. So any item can be served, or trimmed, without the others.
//
// The log's start is its first key and its end is in its last value. If that is an
// unfinished part, the item is removed when the log is opened. The last whole block is
// never trimmed. A cut back to a fork replaces the block that holds the fork, and removes
// those after it, in one step.
//
// # The catalog
//
//	wal              system identifier, segment size, history, branches and start
//	history/<hex id> a timeline history file, as it came
//	upstream         the upstream slot's name and the upstream's settings
//	slot/<name>      a Slot
//	dropped/<name>/<hex time> a DroppedSlot
//	gate/<hex id>    a Gate; one that no slot refers to is garbage
//	skip/<hex id>/<hex LSN> a feedback.Skip of that gate
//	audit/<hex serial> an AuditEntry
//	role             a Role
//	stamp            the feedback.Stamp of the last write to records that a mirror copies
//	ancestry         the feedback.Ancestry of the catalog when the relay last started
//	guard            a feedback.Guard
//	standby/<address> a Standby
//	login/<role>\0<database>\0<credential> a Login
//	salt_key         random text, from which the salts of passwords are made
//	feed/<n>         a Feed
//	feed_serial      the last feed number that was given out
package spool
