// Package archive is the tier below the spool: the logs and the catalog as objects in a Store. It specifies their
// format, and knows nothing of what a log's bytes mean. A Writer changes the archive, and a Reader serves any number of
// streams from it.
//
// # Objects
//
//	manifest                      the one object that is ever replaced, and only by a conditional write
//	wal/<LSN>-<epoch>-<n>         a piece of the WAL log that begins at that LSN, or a page of its index
//	feed-<id>/<LSN>-<epoch>-<n>   the same for a feed
//	state/<LSN>-<epoch>-<n>       changes to the catalog, or the timeline history files; the LSN is zero
//
// The numbers are hexadecimal. The epoch counts the archive's leases, and n the objects of one lease, so no name is
// used twice. An object counts only while the manifest leads to it. Each reference has the object's size and CRC-32C.
//
// The manifest, a page and an object under state/ are JSON in one Zstandard frame, which has a checksum. Manifest,
// Index and Point describe the JSON. A piece is a few megabytes of a log, in frames that are read one at a time:
//
//	piece | frame | frame | ... | heading | heading | ... | number of frames (4) |
//
//	heading | LSN (8) | part (4) | received, Unix microsecs. (8) | size of the frame (4) |
//
// Numbers are big-endian. A frame is compressed by Zstandard, and has the log from its heading's key to the next one.
// Packages wal and feedlog specify its content.
//
// # The index
//
// The manifest lists each log's pieces in order. So that it stays small, each 64 entries that follow each other without
// a gap go into a page, and so do 64 pages. An entry without an object is a stretch in which a feed had no item. An
// entry can end earlier than its piece or page does, after a cut back to a fork.
//
// # The restore point
//
// The manifest's Point is the relay at one instant: its catalog, and where each log ended. So a restored directory is
// like one after a crash. The index may reach further, while an upload that takes long is on its way to the next point.
//
// # Invariants
//
//   - An object is stored before the manifest leads to it, and deleted only after the manifest has ceased to.
//   - Only the holder that the manifest names replaces it, and only the version that this holder has last written. So
//     whoever takes the lease fences the holder before.
//   - The index has all of each log that the point's catalog needs.
//   - An object of an earlier epoch that the manifest does not lead to is garbage.
package archive
