package walrec

import (
	"bytes"

	"github.com/walrelay/walrelay/protocol"
)

// OID names a database or a relation. Database zero has the shared catalogs.
type OID uint32

// Record is a WAL record. The next record starts at End, or after a page header there.
type Record struct {
	Start, End protocol.LSN
	XID        protocol.XID
	// Replicated says that the record has a replication origin.
	Replicated bool

	manager, info byte
	layout        Layout
	raw           []byte
	// data is the record's main data, which is the end of raw. database is that of the last block that names its relation.
	data     []byte
	database OID
}

func (r Record) is(manager, info byte) bool { return r.manager == manager && r.info == info }

// fields reads numbers from the front of a record's bytes. Past their end it returns zeros, and sets short.
type fields struct {
	rest  []byte
	short bool
}

// longestField is the most bytes that are taken at once, except for an array.
const longestField = 12

func (f *fields) take(n uint64) []byte {
	if n > uint64(len(f.rest)) {
		f.rest, f.short = nil, true
		return make([]byte, longestField)
	}
	taken := f.rest[:n]
	f.rest = f.rest[n:]
	return taken
}

func (f *fields) u8() uint8   { return f.take(1)[0] }
func (f *fields) u16() uint16 { return le.Uint16(f.take(2)) }
func (f *fields) u32() uint32 { return le.Uint32(f.take(4)) }

// array takes a count, and then that many elements of the given size.
func (f *fields) array(size uint64) []byte {
	elements := f.take(uint64(f.u32()) * size)
	if f.short {
		return nil
	}
	return elements
}

// split reads the headers of the record's parts, to find its main data and its database. It reports whether the parts
// add up to the record's length.
func (r *Record) split() (valid bool) {
	const (
		lastBlock, topXID, origin, longData, shortData = 32, 252, 253, 254, 255
		hasImage, sameRelation                         = 0x10, 0x80
		hasHole                                        = 0x01
	)
	compressed := byte(0x1C)
	if r.layout.Before15 {
		compressed = 0x02
	}
	f, payload, main := fields{rest: r.raw[headerLen:]}, 0, 0
	for len(f.rest) > payload+main && !f.short {
		switch id := f.u8(); {
		case id == shortData:
			main = int(f.u8())
		case id == longData:
			main = int(f.u32())
		case id == origin:
			r.Replicated = f.u16() != 0
		case id == topXID:
			f.u32()
		case id > lastBlock:
			return false
		default:
			flags := f.u8()
			payload += int(f.u16())
			if flags&hasImage != 0 {
				payload += int(f.u16())
				if image := f.take(3)[2]; image&hasHole != 0 && image&compressed != 0 {
					f.u16()
				}
			}
			if flags&sameRelation == 0 {
				r.database = OID(le.Uint32(f.take(12)[4:]))
			}
			f.u32()
		}
	}
	if f.short || len(f.rest) != payload+main {
		return false
	}
	r.data = r.raw[len(r.raw)-main:]
	return true
}

// Edit is a byte of WAL that is to be changed.
type Edit struct {
	At    protocol.LSN
	Value byte
}

// clearing returns the edits that clear bits in a byte of the main data, and make the checksum fit.
func (r Record) clearing(offset int, bits byte) (edits [5]Edit) {
	changed, at := bytes.Clone(r.raw), len(r.raw)-len(r.data)+offset
	changed[at] &^= bits
	le.PutUint32(changed[crcAt:], checksum(changed))
	for i, at := range [...]int{crcAt, crcAt + 1, crcAt + 2, crcAt + 3, at} {
		edits[i] = Edit{At: r.layout.advance(r.Start, at), Value: changed[at]}
	}
	return edits
}
