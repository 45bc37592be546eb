package wal

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestTailIsBounded(t *testing.T) {
	var tl tail
	const start, n = protocol.LSN(0xFFE00000) + 24, 3 * tailBlocks * tailBlockSize
	for pos := start; pos < start+n; pos += 100_000 {
		tl.append(pos, pattern(pos, 100_000))
	}
	if len(tl.blocks) != tailBlocks || tl.read(tl.start-1, tl.end) != nil {
		t.Fatalf("%d blocks from %s", len(tl.blocks), tl.start)
	}
	if got := tl.read(tl.start+5, tl.end); !bytes.Equal(got, pattern(tl.start+5, tailBlockSize-5)) {
		t.Error("wrong bytes in the oldest block")
	}
}

// pattern returns the n bytes at pos of a stream in which every 8 bytes are their own position.
func pattern(pos protocol.LSN, n int) []byte {
	data := make([]byte, 0, n+16)
	for word := pos &^ 7; word < pos+protocol.LSN(n); word += 8 {
		data = binary.LittleEndian.AppendUint64(data, uint64(word))
	}
	return data[pos&7:][:n]
}
