// Package store has what the WAL log, the feeds' logs and the catalog share: Pebble databases that notice and survive
// damage to their files, tables that are built outside a database, the search for damage in a log, and a file system
// on which a write waits for space.
//
// # Seals and twins
//
// Each database's directory has a file SEAL of 512 bytes, padded with zeros:
//
//	<name> <length> <CRC-32C of the file's first length bytes>\n  for each log and MANIFEST
//	<CRC-32C of the lines above>\n
//
// The seal lets the next start tell damage to those files from the torn end that a crash leaves. A missing or empty
// seal says nothing. A file twin-<name> is a second copy of a MANIFEST, or of a log of the catalog, from which a
// damaged original is repaired.
package store
