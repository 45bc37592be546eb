package walrec

import (
	"math/bits"

	"github.com/walrelay/walrelay/protocol"
)

// CatalogWrite says that a transaction has written a row of a catalog. An update is a removal and an insertion.
// PostgreSQL logs it only for logical decoding.
type CatalogWrite struct {
	// Top is the top-level transaction.
	Top protocol.XID
	// File is the catalog's relfilenode.
	Database, File OID
	Removes        bool
}

// CatalogWrite returns the record as such a write, if it is one.
func (r Record) CatalogWrite() (_ CatalogWrite, is bool) {
	const newCommandID, size, noCommand = 0x70, 34, ^uint32(0)
	if !r.is(heap2Manager, newCommandID) || len(r.data) < size {
		return CatalogWrite{}, false
	}
	return CatalogWrite{
		Top: protocol.XID(le.Uint32(r.data)), Removes: le.Uint32(r.data[8:]) != noCommand,
		Database: OID(le.Uint32(r.data[20:])), File: OID(le.Uint32(r.data[24:])),
	}, true
}

// LooseMessage returns the database of a logical message that belongs to no transaction, or zero for another record.
func (r Record) LooseMessage() OID {
	if r.manager != messageManager || len(r.data) < 5 || r.data[4] != 0 {
		return 0
	}
	return OID(le.Uint32(r.data))
}

// Hash is the value by which a commit tells other backends to forget a cached catalog row. Every change of such a row
// has one for each key that the row can be looked up by.
type Hash uint32

// HashOf returns the Hash of a key that is one OID. PostgreSQL mixes it as MurmurHash3 does in its last step.
func HashOf(oid OID) Hash {
	h := uint32(oid)
	h = (h ^ h>>16) * 0x85ebca6b
	h = (h ^ h>>13) * 0xc2b2ae35
	return Hash(h ^ h>>16)
}

// First returns the Hash of the first of a key's two OIDs, given those of the whole key and of the second.
func (h Hash) First(second Hash) Hash { return h ^ Hash(bits.RotateLeft32(uint32(second), 8)) }
