package wal

import "github.com/walrelay/walrelay/protocol"

const (
	tailBlockSize = protocol.MaxWALPayload
	tailBlocks    = 64 // 8 MiB
)

// tail keeps the newest WAL in memory, where any number of readers share it.
//
// Blocks are aligned to the LSN, so each ends on a page boundary. A byte is written
// once, past the end of every published view, and blocks are never reused. So a copy
// of a tail stays valid without a lock, and a stuck reader pins only the blocks that it refers to.
type tail struct {
	// The tail has the bytes [start, end), and blocks[0] contains start.
	start, end protocol.LSN
	blocks     []*[tailBlockSize]byte
}

// append adds data at pos. If pos is not the tail's end, the tail drops what it has and starts there.
func (t *tail) append(pos protocol.LSN, data []byte) {
	if pos != t.end {
		*t = tail{start: pos, end: pos}
	}
	for len(data) > 0 {
		offset := t.end % tailBlockSize
		if offset == 0 || len(t.blocks) == 0 {
			t.addBlock()
		}
		n := copy(t.blocks[len(t.blocks)-1][offset:], data)
		t.end, data = t.end+protocol.LSN(n), data[n:]
	}
}

// addBlock adds an empty block, and drops the oldest one if the tail is full.
func (t *tail) addBlock() {
	kept := t.blocks
	if len(kept) == tailBlocks {
		kept, t.start = kept[1:], (t.start/tailBlockSize+1)*tailBlockSize
	}
	// Published views share the old slice, so it must not be changed.
	blocks := make([]*[tailBlockSize]byte, 0, len(kept)+1)
	t.blocks = append(append(blocks, kept...), new([tailBlockSize]byte))
}

// read returns the bytes from pos up to limit or the end of their block, or nil if the tail lacks pos.
func (t *tail) read(pos, limit protocol.LSN) []byte {
	limit = min(limit, t.end)
	if pos < t.start || pos >= limit {
		return nil
	}
	rest := t.blocks[pos/tailBlockSize-t.start/tailBlockSize][pos%tailBlockSize:]
	return rest[:min(limit-pos, protocol.LSN(len(rest)))]
}
