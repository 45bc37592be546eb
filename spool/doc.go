// Package spool keeps the relay's durable state: the WAL log, the feeds' logs and
// the catalog.
//
// # Data directory, format 2
//
//	FORMAT     "2\n". Written last when a directory is set up.
//	LOCK       Locked by the one process that uses the directory.
//	catalog/   A small Pebble database of JSON records.
//	wal/       A Pebble database that holds nothing but WAL.
//	incoming/  Tables on their way into a log, and logs on their way out. Emptied at every start.
//	feeds/<n>/ A Pebble database for each feed, with its files of definitions and its note of damage.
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
//	     | size (v) and name of the origin, with flag 2 | size of the entries (v) | entry ... |
//
//	kind   1 a committed transaction, 2 a message outside any
//	flags  1 it has no changes, 2 it has an origin, 4 it has a commit time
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
// and go backwards. A message over 1 MiB is cut into entries, of which only the first
// has a message size.
//
// The log's start is its first key and its end is in its last value. If that is an
// unfinished part, the item is removed when the log is opened. The last whole block is
// never trimmed. A cut back to a fork replaces the block that holds the fork, and removes
// those after it, in one step.
//
// The file DAMAGE lists what is known to be unreadable, so that it shows after a restart:
//
//	<from LSN> <to LSN>\n  for each stretch, up to 256
//
// # Definitions
//
// A definition is the messages that describe a table: with pgoutput, its Type messages and
// its Relation message. An item refers to the definition of each table that it changes, before
// the first change, so any item can be served or trimmed without the others. Since is where the
// log ended before the last item in which the upstream sent that definition. A sender that
// meets a new value there repeats the definition, even if it left out that item.
//
// The definitions lie beside the database, whose keys could otherwise not only grow. A file
// definitions-<LSN in 16 hex digits> is definitions of up to 4 MiB, one after another:
//
//	definition | size (v) | message | size (v) | message | ... |
//
// Many items depend on one definition, so each file has a copy, twin-<name>, from which it is
// mended. If both fail a reference's checksum, the items that have the reference are damaged.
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
// # Room for more
//
// Nothing below is written yet. A reader takes a kind, a flag or a tag that it does not know
// for damage, so the first release that writes one must also raise FORMAT. No block needs to change then.
//
//   - Kinds 3, 4 and 5 are for a prepared transaction, its commit and its rollback, which are
//     items of their own. Flag 8 is for the fields that they add after the origin:
//     | size (v) and text of the GID | position - the prepare's position (v) |.
//   - A streamed transaction is staged outside the log, as parts, which have no header. It enters
//     at its commit. Tag 3 is for an entry that stands for staged parts, tag 4 for the xid of
//     the subtransaction that the following entries belong to, and tag 5 for an empty message.
//   - The plugin and its options belong to the feed's key in the catalog, where none means pgoutput.
//     A plugin that describes tables within its changes has no references.
//
// # Format 1
//
// Format 1 differs only in the feeds' blocks. Their format byte is 0, and their content is
// nothing but pgoutput's messages, as the entries above. Each transaction has its definitions
// among those, whether or not the upstream sent them there.
//
// The migration replaces FORMAT and nothing else, before the first block is written. Old blocks stay
// until they are trimmed, and a reader makes up their headers with Options.DescribeFormat1, so this
// package parses no message. A copy of such an item has a header, and still has its definitions as
// messages, which a sender always passes on.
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
//	role             a Role, in the form of a roleRecord
//	stamp            the feedback.Stamp of the last write to records that a mirror copies
//	ancestry         the feedback.Ancestry of the catalog when the relay last started
//	guard            a feedback.Guard
//	standby/<address> a Standby
//	login/<role>\0<database>\0<credential> a Login
//	salt_key         random text, from which the salts of passwords are made
//	feed/<n>         a Feed
//	feed_serial      the last feed number that was given out
//
// # What a mirror is sent
//
// A write to the catalog is a list of changes. Pebble's batch is made from the list, and so is a JournalEntry with the
// changes to the records that a mirror copies: all but wal, history, upstream, role and ancestry.
//
//	entry  | format = 1 (1) | change | change | ... |
//	change | operation (1) | kind (1) | size (v) and text of the name | size (v) and bytes of the value |
//
//	operation  1 put a record, 2 delete a record, 3 delete the records whose names begin with the name
//	kind       a recordKind, which stands for the part of the key up to the first slash
//
// The name is the rest of the key, and a deletion has an empty value. Entries are never stored. A copy of the whole
// catalog deletes each kind and puts its records, in entries of about 1 MiB. A mirror checks every change of an answer,
// and then stores them all in one batch.
package spool
