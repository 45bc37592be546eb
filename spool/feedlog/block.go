package feedlog

import (
	"encoding/binary"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/internal/store"
)

const (
	blockKeyLen     = 12
	blockTrailerLen = 16

	// The format of a block lies in the top byte of its time, which format 1 left at zero.
	blockFormat     = 2
	blockFormatBits = 56
	blockTimeMask   = 1<<blockFormatBits - 1
)

// cursor is a block's key.
type cursor struct {
	from protocol.LSN
	part uint32
}

func (c cursor) key() []byte {
	key := binary.BigEndian.AppendUint64(make([]byte, 0, blockKeyLen), uint64(c.from))
	return binary.BigEndian.AppendUint32(key, c.part)
}

func decodeCursor(key []byte) (c cursor, valid bool) {
	if len(key) != blockKeyLen {
		return c, false
	}
	return cursor{from: protocol.LSN(binary.BigEndian.Uint64(key)), part: binary.BigEndian.Uint32(key[8:])}, true
}

// block is one value of a feed's log.
type block struct {
	cursor
	// end is zero if the block's item goes on in the next part.
	end      protocol.LSN
	received time.Time
	// format1 says that the content has entries only, and no headers.
	format1 bool
	// cold says that the block comes from the archive.
	cold    bool
	content []byte
}

// whole reports whether the block has whole items, and is not a part of a large one.
func (b block) whole() bool { return b.part == 0 && b.end != 0 }

func contentSize(blocks []block) (size int) {
	for i := range blocks {
		size += len(blocks[i].content)
	}
	return size
}

// placeholder returns a block that keeps a log's end at pos until the next block overwrites it.
func placeholder(pos protocol.LSN) block {
	return block{cursor: cursor{from: pos}, end: pos, received: time.Now()}
}

// next returns the key of the block that must follow this one.
func (b block) next() cursor {
	if b.end == 0 {
		return cursor{from: b.from, part: b.part + 1}
	}
	return cursor{from: b.end}
}

func (b block) addTo(batch *pebble.Batch) error {
	op := batch.SetDeferred(blockKeyLen, len(b.content)+blockTrailerLen)
	copy(op.Key, b.key())
	b.appendValue(op.Value[:0])
	return op.Finish()
}

func (b block) appendValue(dst []byte) []byte {
	dst = binary.BigEndian.AppendUint64(append(dst, b.content...), uint64(b.end))
	stamp := uint64(min(max(b.received.UnixMicro(), 0), blockTimeMask))
	if !b.format1 {
		stamp |= blockFormat << blockFormatBits
	}
	return binary.BigEndian.AppendUint64(dst, stamp)
}

// decodeBlock returns a block whose content belongs to the iterator.
func decodeBlock(iter *pebble.Iterator) (block, error) { return parseBlock(iter.Key(), iter.Value()) }

func parseBlock(key, value []byte) (block, error) {
	at, valid := decodeCursor(key)
	if !valid || len(value) < blockTrailerLen {
		return block{}, store.Damagef("invalid block %x", key)
	}
	n := len(value) - blockTrailerLen
	stamp := binary.BigEndian.Uint64(value[n+8:])
	format := stamp >> blockFormatBits
	if format != 0 && format != blockFormat {
		return block{}, store.Damagef("block %x has the unknown format %d", key, format)
	}
	return block{
		cursor:   at,
		end:      protocol.LSN(binary.BigEndian.Uint64(value[n:])),
		received: time.UnixMicro(int64(stamp & blockTimeMask)),
		format1:  format == 0,
		content:  value[:n],
	}, nil
}

// takeItem removes the first item from a whole block's content, and returns it with its entries.
// It uses describe only for a block of format 1.
func (b *block) takeItem(describe protocol.ItemDescriber) (item Item, entries []byte, err error) {
	var rest []byte
	if b.format1 {
		item, entries, rest, err = decodeFormat1Item(b.content, describe)
	} else {
		item, entries, rest, err = decodeItem(b.content)
	}
	if err != nil {
		return Item{}, nil, err
	}
	b.content, item.Received = rest, b.received
	return item, entries, nil
}

// takeEntries removes the next run of entries from a block's content: the entries of one item if the block is whole,
// and otherwise all the entries of that part.
func (b *block) takeEntries(describe protocol.ItemDescriber) (entries []byte, err error) {
	if b.whole() || b.end != 0 && !b.format1 {
		_, entries, err = b.takeItem(describe)
		return entries, err
	}
	entries, b.content = b.content, nil
	return entries, nil
}
