package feedlog

import (
	"errors"

	"github.com/walrelay/walrelay/protocol"
)

// A block of format 1 has the plugin's messages and no headers. It stays as it is until it is trimmed, and the headers
// are made up whenever it is read. spool.Options.DescribeFormat1 reads the messages for that.

// errNoDescriber does not count as damage, since nothing must be repaired or cut because of it.
var errNoDescriber = errors.New("the feed has blocks of format 1, and the spool was opened without DescribeFormat1")

func (l *Log) describer() protocol.ItemDescriber { return l.dir.describe }

// decodeFormat1Item is decodeItem for a whole block of format 1.
func decodeFormat1Item(src []byte, describe protocol.ItemDescriber) (item Item, entries, rest []byte, err error) {
	var header protocol.ItemHeader
	for rest = src; header.End == 0; {
		header, rest, err = describeFormat1Entry(header, rest, describe)
		if err != nil {
			return Item{}, nil, nil, err
		}
	}
	item = itemFromHeader(header)
	if !item.valid() {
		return Item{}, nil, nil, errDamagedItem
	}
	return item, src[:len(src)-len(rest)], rest, nil
}

// largeFormat1Item makes up the header of an item from its first and its last part. It also returns the
// number of the last part that has entries, since format 1 could end an item with an empty part.
func largeFormat1Item(first, last block, describe protocol.ItemDescriber) (item Item, lastPart uint32, err error) {
	// The first two messages of a transaction tell all of its header but its end.
	header, rest, err := describeFormat1Entry(protocol.ItemHeader{}, first.content, describe)
	if err == nil && header.Transaction {
		header, _, err = describeFormat1Entry(header, rest, describe)
	}
	if err != nil {
		return Item{}, 0, err
	}
	item = itemFromHeader(header)
	item.End, item.Received, lastPart = last.end, last.received, last.part
	if len(last.content) == 0 {
		lastPart--
	}
	return item, lastPart, nil
}

// describeFormat1Entry adds the first entry of src to a header. That entry must begin a message.
func describeFormat1Entry(
	header protocol.ItemHeader, src []byte, describe protocol.ItemDescriber,
) (_ protocol.ItemHeader, rest []byte, err error) {
	if describe == nil {
		return header, nil, errNoDescriber
	}
	entry, rest, err := decodeEntry(src, nil)
	if err != nil || entry.Size == 0 {
		return header, nil, errDamagedEntry
	}
	header, err = describe(header, entry.LSN, entry.Data)
	if err != nil {
		return header, nil, errDamagedItem
	}
	return header, rest, nil
}

func itemFromHeader(h protocol.ItemHeader) Item {
	item := Item{
		Kind: ItemMessage, Position: h.Position, End: h.End, FirstLSN: h.FirstLSN, XID: h.XID, Committed: h.Committed,
		Empty: h.Empty, Replicated: h.Replicated, Origin: h.Origin,
	}
	if h.Transaction {
		item.Kind = ItemTransaction
	}
	return item
}
