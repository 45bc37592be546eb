package spool

import "github.com/walrelay/walrelay/protocol"

// A block of format 1 has pgoutput's messages and no headers. It stays as it is until it is trimmed,
// and the headers are made up whenever it is read. This file is all that the package knows of a plugin.

// decodeFormat1Item is decodeItem for a whole block of format 1.
func decodeFormat1Item(src []byte) (item Item, entries, rest []byte, err error) {
	if item, err = beginFormat1Item(src); err != nil {
		return Item{}, nil, nil, err
	}
	for rest = src; item.End == 0; {
		var m protocol.Output
		if _, m, rest, err = decodeFormat1Entry(rest); err != nil {
			return Item{}, nil, nil, err
		}
		item.End = m.End
	}
	if !item.valid() {
		return Item{}, nil, nil, errDamagedItem
	}
	return item, src[:len(src)-len(rest)], rest, nil
}

// largeFormat1Item makes up the header of an item from its first and its last part. It also returns the
// number of the last part that has entries, since format 1 could end an item with an empty one.
func largeFormat1Item(first, last block) (item Item, lastPart uint32, err error) {
	item, err = beginFormat1Item(first.content)
	item.End, item.Received, lastPart = last.end, last.received, last.part
	if len(last.content) == 0 {
		lastPart--
	}
	return item, lastPart, err
}

// beginFormat1Item returns all of an item's header but its end, which the first two messages tell.
func beginFormat1Item(entries []byte) (Item, error) {
	first, m, rest, err := decodeFormat1Entry(entries)
	switch {
	case err != nil || m.Position == 0:
		return Item{}, errDamagedItem
	case m.Kind != protocol.OutBegin:
		return Item{Kind: ItemMessage, Position: m.Position, FirstLSN: m.Position}, nil
	}
	item := Item{Kind: ItemTransaction, Position: m.Position, FirstLSN: first.LSN}
	item.XID, item.Committed = protocol.ParseBegin(first.Data)
	second, m, _, err := decodeFormat1Entry(rest)
	item.Empty = m.Kind == protocol.OutCommit
	if m.Kind == protocol.OutOrigin {
		item.Replicated, item.Origin, item.FirstLSN = true, protocol.ParseOrigin(second.Data), second.LSN
	}
	return item, err
}

// decodeFormat1Entry decodes an entry that begins a message.
func decodeFormat1Entry(src []byte) (e Entry, m protocol.Output, rest []byte, err error) {
	e, rest, err = decodeEntry(src, nil)
	if err == nil {
		m, err = protocol.ParseOutput(e.Data)
	}
	if err != nil || e.Size == 0 {
		return Entry{}, protocol.Output{}, nil, errDamagedEntry
	}
	return e, m, rest, nil
}
