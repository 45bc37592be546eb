// Package catalog keeps the relay's small durable records, such as slots, gates, feeds and logins, in a Pebble
// database. It also keeps the journal of recent writes from which a mirror copies them.
//
// # Records
//
// The values are JSON, except for history files and the salt key. The keys are:
//
//	wal              a WALLayout
//	history/<hex id> a timeline history file, as it came
//	upstream         the upstream slot's name and the upstream's settings
//	slot/<name>      a Slot
//	dropped/<name>/<hex time> a DroppedSlot
//	gate/<hex id>    a Gate; one that no slot refers to is garbage
//	skip/<hex id>/<hex LSN> a feedback.Skip of that gate
//	shapes/<hex id>/<hex OID> the Shapes of one of that gate's tables, or for OID 0 its baseline
//	audit/<hex serial> an AuditEntry
//	role             a Role, in the form of a roleRecord
//	stamp            the feedback.Stamp of the last write to records that a mirror copies
//	ancestry         the feedback.Ancestry of the catalog when the relay last started
//	archive          an Archive
//	rules            the feedback.Rulebook that the relay serves under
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
package catalog
