package spool

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func FuzzBlock(f *testing.F) {
	entries := Entry{LSN: 7, Data: []byte("piece")}.append(Entry{LSN: 9, Size: 300, Data: make([]byte, 200)}.append(nil))
	for _, b := range []block{placeholder(5), {cursor: cursor{from: 1 << 40, part: 2}, entries: entries}, {end: 9, entries: entries[:30]}} {
		f.Add(b.key(), b.appendValue(nil))
	}
	f.Fuzz(func(t *testing.T, key, value []byte) {
		b, err := parseBlock(key, value)
		if err == nil && (!bytes.Equal(b.key(), key) || !bytes.Equal(b.appendValue(nil), value)) {
			t.Fatalf("read as %+v", b)
		}
		for rest := b.entries; len(rest) > 0 && err == nil; {
			var e Entry
			before := rest
			if e, rest, err = decodeEntry(rest); err != nil {
				break
			}
			again, left, err := decodeEntry(e.append(nil))
			if err != nil || len(left) > 0 || again.LSN != e.LSN || again.Size != e.Size || !bytes.Equal(again.Data, e.Data) ||
				!bytes.HasSuffix(before, slices.Concat(e.Data, rest)) || len(rest) >= len(before) {
				t.Fatalf("%x was read as %+v, and then as %+v, %v", before, e, again, err)
			}
		}
		if err != nil && !Damaged(err) {
			t.Errorf("%v does not count as damage", err)
		}
	})
}

// A key lies between the bounds that a read of its chunk uses.
func FuzzChunkKey(f *testing.F) {
	f.Add(branch{Timeline: 3}.appendKey(nil, logStart, time.UnixMicro(1<<50)))
	f.Fuzz(func(t *testing.T, key []byte) {
		c, err := decodeChunk(key, nil)
		if err != nil {
			if !Damaged(err) || len(key) == chunkKeyLen {
				t.Error(err)
			}
			return
		}
		b := branch{Timeline: protocol.TimelineID(binary.BigEndian.Uint32(key))}
		if !bytes.Equal(b.appendKey(nil, c.start, c.received), key) || bytes.Compare(b.bound(c.start), key) >= 0 ||
			c.start < protocol.MaxLSN && bytes.Compare(key, b.bound(c.start+1)) >= 0 {
			t.Errorf("read as %+v", c)
		}
	})
}

func FuzzSeal(f *testing.F) {
	f.Add([]byte("000002.log 99 00000007\nMANIFEST-000001 0 00000000\n"), uint16(3))
	f.Add([]byte("000002.log -1 00000007\n"), uint16(600))
	f.Add([]byte(strings.Repeat(strings.Repeat("\xff", 24)+" 1 1\n", maxStamps)), uint16(0))
	f.Fuzz(func(t *testing.T, lines []byte, at uint16) {
		// The fuzzer would not find the checksum.
		content := fmt.Appendf(bytes.Clone(lines), "%08x\n", crc32.Checksum(lines, castagnoli))
		content = append(content, make([]byte, max(0, sealSize-len(content)))...)
		stamps, valid := decodeSeal(content)
		if !valid {
			return
		}
		for _, st := range stamps {
			if st.fits(nil) && st.length != 0 {
				t.Errorf("an empty file fits %+v", st)
			}
		}
		if !bytes.Equal(encodeSeal(nil, stamps), content) {
			t.Errorf("read as %+v", stamps)
		}
		content[at%sealSize] ^= 1 << (at / sealSize % 8)
		if stamps, valid := decodeSeal(content); valid {
			t.Errorf("with a flipped bit it was read as %+v", stamps)
		}
	})
}
