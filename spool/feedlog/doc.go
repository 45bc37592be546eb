// Package feedlog keeps the logs of the feeds. A feed is one decoded logical stream, which any number of slots read.
// Each Log has a Pebble database and files of table definitions, in a subdirectory of the Dir. A Writer appends
// whole transactions to it, and Readers go by its immutable Views.
//
// # Blocks and items
//
// An item is a transaction, or a logical message outside one. Its header has all that
// a sender, a gate or a listing needs to place it, so the plugin's bytes are opaque here.
// Each value is a block of about 64 KiB: any number of whole items, or one part of a
// single large item. Numbers are big-endian, or unsigned varints where marked (v).
//
//	key   | from LSN (8) | part (4) |
//	value | content | end LSN (8) | format = 2 (1) | received, Unix microsecs. (7) |
//
//	content of a whole block   | item | item | ... |
//	        of the last part   | item |
//	        of any other part  | entry | entry | ... |
//
// A block accounts for the positions [from, end), and the next one starts at its end,
// so a gap shows. End is zero in every part but the last. A block without content
// records an idle position.
//
//	item | kind (1) | flags (1) | position (v) | end - position (v) | position - first LSN (v) |
//	     | xid (v) | committed, Unix microsecs. (8), with flag 4 |
//	     | size (v) and name of the origin, with flag 2 |
//	     | size (v) and text of the GID, and the position of a late PREPARE (v), from kind 3 on |
//	     | size (v) and bitmap of the seats that it has changes for, with flag 8 |
//	     | size of the entries (v) | entry ... |
//
//	kind   1 a committed transaction, 2 a message outside any, 3 a PREPARE with its changes,
//	       4 COMMIT PREPARED, 5 ROLLBACK PREPARED, 6 a late PREPARE with its changes and its commit
//	flags  1 it has no changes, 2 it has an origin, 4 it has a commit time,
//	       8 its changes to tables are not for every seat, 16 such an item has a logical message
//
// A header is written when its item is complete. That suits a plugin whose first message does
// not tell the position. It also puts a large item's header into its last part, where a reader
// looks first, so an item that was only half written cannot be begun.
//
//	message    | message size (v) | data size (v), not 0 | message LSN (8) | data |
//	reference  | tag (v) | 0 (1) | table (v) | since (v) | file (v) | offset (v) | size (v) | CRC-32C (v) |
//
//	tag    1 the next change needs this definition, 2 the upstream sent it here
//
// An entry is a message or a reference. A message's own LSN orders nothing: those repeat
// and go backwards. A long row or logical message may be cut into entries, of which
// only the first has a message size. No entry has more than 1 MiB.
//
// The log's start is its first key and its end is in its last value. If that is an
// unfinished part, the item is removed when the log is opened. The last whole block is
// never trimmed. A cut back to a fork replaces the block that contains the fork, and removes
// those after it, in one step.
//
// The file DAMAGE lists what is known to be unreadable, so that it shows after a restart:
//
//	<from LSN> <to LSN>\n  for each stretch, up to 256
//
// # Definitions
//
// A definition is the messages that describe a table: with pgoutput, its Type messages and
// its Relation message. Other plugins have none. An item refers to the definition of each table
// that it changes, before the first change, so any item can be served or trimmed without the others.
// Since is where the log ended before the last item in which the upstream sent that definition. A sender that
// meets a new value there repeats the definition, even if it left out that item.
//
// On a feed that serves several keys, a definition begins with a message of the relay's own, protocol.Grants. It says
// which seats get which kinds of the table's changes. A definition without one is for every seat.
//
// The definitions lie beside the database, whose keys could otherwise not only grow. A file
// definitions-<LSN in 16 hex digits> is definitions of up to 4 MiB, one after another:
//
//	definition | size (v) | message | size (v) | message | ... |
//
// Many items depend on one definition, so each file has a copy, twin-<name>, from which it is
// repaired. If both fail a reference's checksum, the items that have the reference are damaged.
//
// A writer, which lasts for one upstream connection, begins a file with its first definition
// and stores each version once. It begins another if that one is damaged, or has got 1 MiB of new
// versions and at least as many bytes of them as of definitions that an earlier file has too.
//
// Invariants:
//   - A definition is synced before any block that refers to it.
//   - A file is named for the log's end when it was begun, and only the items from there up to
//     the next file's name refer to it. So it is removed once the log starts at or past that name.
//   - Before a file is begun, those with its name or a later one are removed. Their items were
//     cut off, or were never durable.
//
// # Streamed transactions
//
// An open transaction is staged outside the log, in a file under incoming/ that lasts no longer than the upstream's
// connection. At its commit it is copied into the log as an item like any other. Events tell live readers of its
// blocks.
//
//	file  | frame | frame | ... |
//	frame | size (4) | CRC-32C (4) | about 16 KiB of message entries, compressed by MinLZ |
//
// # In the archive
//
// With an archive the database is a cache of the log's newest part. A frame of the archive has some blocks in order,
// and each definition that they refer to, so it can be read without any other.
//
//	frame  | record | record | ... |
//	record | 1 (1) | a block's key (12) | size (v) and bytes of its value |
//	   or  | 2 (1) | file (v) | offset (v) | CRC-32C (v) | size (v) and bytes of a definition |
//
// Blocks without content that follow each other within a second become one. A piece that begins within a large item
// ends with that item at the latest.
//
// # Room for more
//
// Nothing below is written yet. A reader takes a kind, a flag or a tag that it does not know
// for damage, so the first release that writes one must also raise FORMAT. No block needs to change then.
//
//   - Tag 5 is for an empty message.
//
// # Format 1
//
// Format 1 of the data directory has other blocks. Their format byte is 0, and their content is
// nothing but pgoutput's messages, as the entries above. Each transaction has its definitions
// among those, whether or not the upstream sent them there.
//
// Old blocks stay until they are trimmed, and a reader makes up their headers with spool.Options.DescribeFormat1,
// so this package parses no message. A copy of such an item has a header, and still has its definitions as
// messages, which a sender always passes on.
package feedlog
