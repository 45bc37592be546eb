package spool

import (
	"encoding/binary"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
)

const (
	blockKeyLen     = 12
	blockTrailerLen = 16
)

// cursor is a block's key.
type cursor struct {
	from protocol.LSN
	part uint32
}

func (c cursor) key() []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(make([]byte, 0, blockKeyLen), uint64(c.from)), c.part)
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
	entries  []byte
}

// placeholder returns a block that keeps a log's end at pos until the next one overwrites it.
func placeholder(pos protocol.LSN) block {
	return block{cursor: cursor{from: pos}, end: pos, received: time.Now()}
}

// next returns the key of the block that must follow.
func (b block) next() cursor {
	if b.end == 0 {
		return cursor{from: b.from, part: b.part + 1}
	}
	return cursor{from: b.end}
}

func (b block) addTo(batch *pebble.Batch) error {
	op := batch.SetDeferred(blockKeyLen, len(b.entries)+blockTrailerLen)
	copy(op.Key, b.key())
	b.appendValue(op.Value[:0])
	return op.Finish()
}

func (b block) appendValue(dst []byte) []byte {
	dst = binary.BigEndian.AppendUint64(append(dst, b.entries...), uint64(b.end))
	return binary.BigEndian.AppendUint64(dst, uint64(b.received.UnixMicro()))
}

// decodeBlock returns a block whose entries belong to the iterator.
func decodeBlock(iter *pebble.Iterator) (block, error) { return parseBlock(iter.Key(), iter.Value()) }

func parseBlock(key, value []byte) (block, error) {
	at, valid := decodeCursor(key)
	if !valid || len(value) < blockTrailerLen {
		return block{}, damaged("invalid block %x", key)
	}
	n := len(value) - blockTrailerLen
	return block{
		cursor:   at,
		end:      protocol.LSN(binary.BigEndian.Uint64(value[n:])),
		received: time.UnixMicro(int64(binary.BigEndian.Uint64(value[n+8:]))),
		entries:  value[:n],
	}, nil
}

// Entry is a pgoutput message, or a piece of one that is longer than maxWholeEntry.
type Entry struct {
	// LSN is the one that the message came with.
	LSN protocol.LSN
	// Size is the whole message's length. It is zero on each piece after the first.
	Size int
	Data []byte
}

func (e Entry) append(dst []byte) []byte {
	dst = binary.AppendUvarint(binary.AppendUvarint(dst, uint64(e.Size)), uint64(len(e.Data)))
	return append(binary.BigEndian.AppendUint64(dst, uint64(e.LSN)), e.Data...)
}

var errDamagedEntry error = damaged("invalid entry in a feed's log")

func decodeEntry(src []byte) (e Entry, rest []byte, err error) {
	size, n := binary.Uvarint(src)
	length, m := binary.Uvarint(src[max(n, 0):])
	if n <= 0 || m <= 0 || len(src) < n+m+8 || length > uint64(len(src)-n-m-8) {
		return Entry{}, nil, errDamagedEntry
	}
	data := src[n+m+8:]
	return Entry{LSN: protocol.LSN(binary.BigEndian.Uint64(src[n+m:])), Size: int(size), Data: data[:length:length]}, data[length:], nil
}
