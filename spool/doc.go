// Package spool opens the relay's data directory, which has all of its durable state. It locks the directory, checks
// and migrates its format, looks for damage in it, and hands out its three parts. Each part's package specifies its
// own format on disk:
//
//	wal      the log of physical WAL
//	feedlog  the logs of the feeds, which are decoded logical streams
//	catalog  slots, gates, logins and other small records
//
// Package archive keeps all three in an object store, below the spool.
// Package damage describes what cannot be read from a log. Package internal/store has what the parts share: the
// Pebble databases, the files that protect those from damage, and the handling of a full volume.
//
// # Data directory, format 2
//
//	FORMAT     "2\n". Written last when a directory is set up.
//	LOCK       Locked by the one process that uses the directory.
//	catalog/   A small Pebble database of JSON records.
//	wal/       A Pebble database that has nothing but WAL.
//	incoming/  Tables on their way into a log, and logs on their way out. Emptied at every start.
//	feeds/<n>/ A Pebble database for each feed, with its files of definitions and its note of damage.
//	ballast/   Empty files with preallocated space, which is given up on a full volume.
//	damaged/   Files that were found damaged, and replaced. Nothing reads them.
//	scratch    A link to the directory of a salvage that is running. Not the spool's concern.
//	admin.sock The running relay's socket for commands. Not the spool's concern.
//
// # Format 1
//
// Format 1 differs only in the blocks of the feeds' logs, which package feedlog still reads where they lie. So the
// migration replaces FORMAT and nothing else, before the first new block is written.
package spool
