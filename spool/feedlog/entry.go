package feedlog

import (
	"encoding/binary"
	"math"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// Entry is one element of an item: a message of the plugin, a piece of a long message, or a reference
// to a table's definition.
type Entry struct {
	// LSN is the LSN that the upstream sent with the message. It may be zero on a piece after the first.
	LSN protocol.LSN
	// Size is the whole message's length. It is zero on each piece after the first.
	Size int
	Data []byte
	// Definition is set in a reference, in place of the fields above. It is valid as long as Data would be.
	Definition *Definition
	// End is the item's end on its last entry, and zero on its other entries.
	End protocol.LSN
}

// Definition refers to the messages that describe a table. Log.Definition reads them.
type Definition struct {
	Table protocol.RelationID
	// Sent is set on a definition that the upstream itself sent at this place in the item.
	Sent bool
	// Since tells a sender when it must repeat the definition. It is the same in two items of a log only if the upstream
	// sent no definition of the table after the earlier of the two, up to this entry. It is never zero.
	Since protocol.LSN

	place definitionPlace
	// A reader sets the rest. item is the position of the item that has the reference, and block is the key of its
	// block. cold says that the block came from the archive.
	item  protocol.LSN
	block cursor
	cold  bool
}

// The tags of the entries that are not the plugin's bytes.
const (
	tagDefinitionUsed = 1
	tagDefinitionSent = 2
)

func appendMessage(dst []byte, e Entry) []byte {
	dst = binary.AppendUvarint(binary.AppendUvarint(dst, uint64(e.Size)), uint64(len(e.Data)))
	return append(binary.BigEndian.AppendUint64(dst, uint64(e.LSN)), e.Data...)
}

func appendDefinition(dst []byte, d Definition) []byte {
	tag := byte(tagDefinitionUsed)
	if d.Sent {
		tag = tagDefinitionSent
	}
	dst = append(dst, tag, 0)
	p := d.place
	for _, field := range [...]uint64{
		uint64(d.Table), uint64(d.Since), uint64(p.file), uint64(p.offset), uint64(p.size), uint64(p.checksum),
	} {
		dst = binary.AppendUvarint(dst, field)
	}
	return dst
}

var errDamagedEntry error = store.Damagef("invalid entry in a feed's log")

// decodeEntry returns an entry whose data refers to src. A reference is decoded into d, and is invalid if d is nil.
func decodeEntry(src []byte, d *Definition) (e Entry, rest []byte, err error) {
	f := fields{rest: src}
	size, length := f.uvarint(), f.uvarint()
	if length > 0 {
		e = Entry{LSN: protocol.LSN(f.uint64()), Size: int(size), Data: f.take(length)}
		if f.short || size > math.MaxInt32 || size != 0 && size < length {
			return Entry{}, nil, errDamagedEntry
		}
		return e, f.rest, nil
	}
	if d == nil {
		return Entry{}, nil, errDamagedEntry
	}
	tag := size
	*d = Definition{
		Sent: tag == tagDefinitionSent, Table: protocol.RelationID(f.uvarint()), Since: protocol.LSN(f.uvarint()),
	}
	d.place = definitionPlace{
		file: protocol.LSN(f.uvarint()), offset: int64(f.uvarint()),
		size: uint32(f.uvarint()), checksum: uint32(f.uvarint()),
	}
	known := tag == tagDefinitionUsed || tag == tagDefinitionSent
	if f.short || !known || d.Since == 0 || d.place.offset < 0 || d.place.size > maxDefinitionSize {
		return Entry{}, nil, errDamagedEntry
	}
	return Entry{Definition: d}, f.rest, nil
}
