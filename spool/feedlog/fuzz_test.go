package feedlog

import (
	"bytes"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
)

var seedPlace = definitionPlace{file: 2, offset: 8, size: 9, checksum: 1}

// seedBlocks returns blocks of each shape and format, and one that is cut short.
func seedBlocks() []block {
	entries := appendMessage(nil, Entry{LSN: 9, Size: 300, Data: make([]byte, 200)})
	entries = appendMessage(entries, Entry{LSN: 7, Data: []byte("piece")})
	entries = appendDefinition(entries, Definition{Table: 5, Since: 3, Sent: true, place: seedPlace})
	items := appendItem(nil, Item{
		Kind: ItemTransaction, Position: 7, End: 8, FirstLSN: 4, XID: 8, Committed: time.UnixMicro(8),
		Replicated: true, Origin: "elsewhere",
	}, entries)
	items = appendItem(items, Item{Kind: ItemMessage, Position: 8, End: 9}, entries)

	var format1 []byte
	transaction := protocol.NoticeTransaction(200, 192, 200, time.Unix(1e9, 0), "", "")
	origin := []byte("O\x00\x00\x00\x00\x00\x00\x00\x01elsewhere\x00")
	for _, message := range slices.Insert(transaction, 1, origin) {
		format1 = appendMessage(format1, Entry{LSN: 150, Size: len(message), Data: message})
	}
	return []block{
		placeholder(5),
		{cursor: cursor{from: 1 << 40, part: 2}, content: entries},
		{end: 9, content: items},
		{end: 9, content: items[:30]},
		{end: 200, format1: true, content: format1},
	}
}

func FuzzBlock(f *testing.F) {
	for _, b := range seedBlocks() {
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
		if err != nil && !damage.Is(err) {
			t.Errorf("%v does not count as damage", err)
		}
		if err != nil || !b.whole() || b.format1 || len(b.content) == 0 {
			return
		}
		item, entries, _, _ := decodeItem(b.content)
		again, same, rest, err := decodeItem(appendItem(nil, item, entries))
		if err != nil || again != item && !item.Committed.IsZero() || !bytes.Equal(same, entries) || len(rest) > 0 {
			t.Errorf("read as %+v, and then as %+v, %v", item, again, err)
		}
	})
}

func FuzzEntry(f *testing.F) {
	f.Add(appendMessage(nil, Entry{LSN: 9, Size: 300, Data: make([]byte, 200)}))
	f.Add(appendDefinition(nil, Definition{Table: 5, Since: 3, place: seedPlace}))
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
		same := again.LSN == e.LSN && again.Size == e.Size && bytes.Equal(again.Data, e.Data) && first == second
		consumed := bytes.HasSuffix(src, slices.Concat(e.Data, rest)) && len(rest) < len(src)
		if err != nil || len(left) > 0 || !same || !consumed {
			t.Fatalf("read as %+v, and then as %+v, %v", e, again, err)
		}
	})
}

func FuzzDefinition(f *testing.F) {
	f.Add(encodeMessages([][]byte{[]byte("type"), make([]byte, 100)}))
	f.Fuzz(func(t *testing.T, content []byte) {
		messages, err := decodeMessages(content)
		if err != nil {
			return
		}
		again, err := decodeMessages(encodeMessages(messages))
		if err != nil || len(messages) == 0 || !slices.EqualFunc(again, messages, bytes.Equal) {
			t.Errorf("read as %q, and then as %q, %v", messages, again, err)
		}
	})
}

func FuzzDamageNote(f *testing.F) {
	f.Add(encodeDamageNote([]damage.Range{{From: 1, To: 2}, {From: 1 << 40, To: 1 << 41}}))
	f.Fuzz(func(t *testing.T, text string) {
		all, valid := decodeDamageNote(text)
		if again, _ := decodeDamageNote(encodeDamageNote(all)); valid && !reflect.DeepEqual(again, all) {
			t.Errorf("read as %+v, and then as %+v", all, again)
		}
	})
}
