package spool

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func FuzzBlock(f *testing.F) {
	entries := appendMessage(appendMessage(nil, Entry{LSN: 9, Size: 300, Data: make([]byte, 200)}), Entry{LSN: 7, Data: []byte("piece")})
	entries = appendDefinition(entries, Definition{Table: 5, Since: 3, Sent: true, place: definitionPlace{file: 2, offset: 8, size: 9, checksum: 1}})
	items := appendItem(appendItem(nil, modelItem{end: 8, version: 1}.header(), entries), Item{Kind: ItemMessage, Position: 8, End: 9}, entries)
	var old []byte
	for _, m := range format1Transaction(200, "elsewhere", 10).messages {
		old = appendMessage(old, m)
	}
	for _, b := range []block{
		placeholder(5), {cursor: cursor{from: 1 << 40, part: 2}, content: entries}, {end: 9, content: items}, {end: 9, content: items[:30]},
		{end: 200, format1: true, content: old},
	} {
		f.Add(b.key(), b.appendValue(nil))
	}
	f.Fuzz(func(t *testing.T, key, value []byte) {
		b, err := parseBlock(key, value)
		if err == nil && (!bytes.Equal(b.key(), key) || !bytes.Equal(b.appendValue(nil), value)) {
			t.Fatalf("read as %+v", b)
		}
		if err == nil {
			err = checkBlock(b, protocol.DescribePgoutputItem, func(definitionPlace) error { return nil })
		}
		if err != nil && !Damaged(err) {
			t.Errorf("%v does not count as damage", err)
		}
		if err != nil || !b.whole() || b.format1 || len(b.content) == 0 {
			return
		}
		item, entries, _, _ := decodeItem(b.content)
		if again, same, rest, err := decodeItem(appendItem(nil, item, entries)); err != nil || again != item && !item.Committed.IsZero() ||
			!bytes.Equal(same, entries) || len(rest) > 0 {
			t.Errorf("read as %+v, and then as %+v, %v", item, again, err)
		}
	})
}

func FuzzEntry(f *testing.F) {
	f.Add(appendMessage(nil, Entry{LSN: 9, Size: 300, Data: make([]byte, 200)}))
	f.Add(appendDefinition(nil, Definition{Table: 5, Since: 3, place: definitionPlace{file: 2, offset: 8, size: 9, checksum: 1}}))
	f.Fuzz(func(t *testing.T, src []byte) {
		var first, second Definition
		e, rest, err := decodeEntry(src, &first)
		if err != nil {
			return
		}
		encoded := appendMessage(nil, e)
		if e.Definition != nil {
			encoded = appendDefinition(nil, first)
		}
		again, left, err := decodeEntry(encoded, &second)
		if err != nil || len(left) > 0 || again.LSN != e.LSN || again.Size != e.Size || !bytes.Equal(again.Data, e.Data) || first != second ||
			!bytes.HasSuffix(src, slices.Concat(e.Data, rest)) || len(rest) >= len(src) {
			t.Fatalf("read as %+v, and then as %+v, %v", e, again, err)
		}
	})
}

func FuzzDefinition(f *testing.F) {
	f.Add(encodeMessages(modelDefinition(changingTable, 1)))
	f.Fuzz(func(t *testing.T, content []byte) {
		messages, err := decodeMessages(content)
		if err != nil {
			return
		}
		if again, err := decodeMessages(encodeMessages(messages)); err != nil || len(messages) == 0 || !slices.EqualFunc(again, messages, bytes.Equal) {
			t.Errorf("read as %q, and then as %q, %v", messages, again, err)
		}
	})
}

func FuzzDamageNote(f *testing.F) {
	f.Add(encodeDamageNote([]Damage{{From: 1, To: 2}, {From: 1 << 40, To: 1 << 41}}))
	f.Fuzz(func(t *testing.T, text string) {
		all, valid := decodeDamageNote(text)
		if again, _ := decodeDamageNote(encodeDamageNote(all)); valid && !reflect.DeepEqual(again, all) {
			t.Errorf("read as %+v, and then as %+v", all, again)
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
