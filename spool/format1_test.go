package spool

import (
	"bytes"
	"encoding/binary"
	"errors"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
)

func openFormat1(t *testing.T, fs vfs.FS) *Spool {
	t.Helper()
	s, err := open(fs, "", Options{Log: zap.NewNop(), DescribeFormat1: protocol.DescribePgoutputItem})
	must(t, err)
	return s
}

// format1Item is an item's entries, and the header that they should be given.
type format1Item struct {
	header   Item
	messages []Entry
}

// format1Transaction returns a transaction with rows of those sizes. An empty origin is none.
func format1Transaction(end protocol.LSN, origin string, rows ...int) (item format1Item) {
	item.header = Item{
		Kind: ItemTransaction, Position: end - 8, End: end, FirstLSN: end - 50, XID: protocol.XID(end),
		Committed: time.Unix(1e9+int64(end), 0), Received: time.Unix(2e9+int64(end), 0),
		Empty: len(rows) == 0, Replicated: origin != "", Origin: origin,
	}
	add := func(lsn protocol.LSN, data []byte) {
		for size := len(data); len(data) > 0; size = 0 {
			n := len(data)
			if n > maxWholeEntry {
				n = 2 * blockSize
			}
			item.messages, data = append(item.messages, Entry{LSN: lsn, Size: size, Data: data[:n]}), data[n:]
		}
	}
	frame := protocol.NoticeTransaction(item.header.XID, end-8, end, item.header.Committed, "", "")
	if origin == "" {
		add(end-50, frame[0])
	} else {
		add(0, frame[0])
		add(end-50, []byte("O\x00\x00\x00\x00\x00\x00\x00\x01"+origin+"\x00"))
	}
	for _, size := range rows {
		add(0, []byte("R\x00\x00\x00\x07public\x00t\x00d\x00\x00"))
		add(end-50, append([]byte("I\x00\x00\x00\x07"), make([]byte, size)...))
	}
	add(end, frame[2])
	return item
}

// writeFormat1 stores items as format 1 did: together in a block, or one in parts, of which the last may be empty.
func writeFormat1(t *testing.T, log *FeedLog, at cursor, items []format1Item, finished bool) cursor {
	t.Helper()
	batch, last := log.db.NewBatch(), items[len(items)-1].header
	b := block{cursor: at, format1: true, received: last.Received.Add(-time.Minute)}
	for _, item := range items {
		for _, m := range item.messages {
			b.content = appendMessage(b.content, m)
			if len(b.content) >= blockSize {
				must(t, b.addTo(batch))
				b.cursor, b.content = b.next(), nil
			}
		}
	}
	b.end, b.received = last.End, last.Received
	if finished {
		must(t, b.addTo(batch))
	}
	must(t, errors.Join(batch.Commit(pebble.Sync), batch.Close()))
	return b.next()
}

// format1Directory returns a directory of format 1 as a crash left it, within a large transaction, and its whole items.
func format1Directory(t *testing.T) (*vfs.MemFS, []format1Item) {
	message := append(binary.BigEndian.AppendUint64([]byte("M\x00"), 450), "prefix\x00\x00\x00\x00\x00"...)
	shared := []format1Item{
		format1Transaction(200, "", 10), format1Transaction(300, ""), format1Transaction(400, "elsewhere", 5, 5),
		{
			Item{Kind: ItemMessage, Position: 449, End: 450, FirstLSN: 449},
			[]Entry{{LSN: 450, Size: len(message), Data: message}},
		},
	}
	for i := range shared {
		shared[i].header.Received = time.Unix(2e9, 0)
	}
	blocks := [][]format1Item{
		shared,
		{format1Transaction(600, "elsewhere", blockSize, 2*maxWholeEntry, 9)},
		{format1Transaction(700, "", blockSize-100)}, // Its commit fills the first part, so the second is empty.
		{format1Transaction(800, "", 1)},
	}
	mem := &crashableFS{MemFS: vfs.NewCrashableMem()}
	s := openFormat1(t, mem)
	log, at := createFeed(t, s), cursor{from: testFeed.Begin}
	for _, items := range blocks {
		at = writeFormat1(t, log, at, items, true)
	}
	must(t, log.withBlockAt(650, func(b block) error {
		if b.part != 1 || len(b.content) != 0 {
			t.Fatalf("the item ends in part %d, with %d bytes", b.part, len(b.content))
		}
		return nil
	}))
	writeFormat1(t, log, at, []format1Item{format1Transaction(900, "", blockSize, blockSize)}, false)
	must(t, writeFile(mem, formatFile, []byte("1\n")))
	crashed := mem.clone(vfs.CrashCloneCfg{})
	must(t, errors.Join(log.Close(), s.Close()))
	return crashed, slices.Concat(blocks...)
}

// checkFormat1 expects a log to begin with those items.
func checkFormat1(t *testing.T, log *FeedLog, items []format1Item) *FeedReader {
	t.Helper()
	view := log.View()
	reader, err := log.Reader(view.Start)
	must(t, err)
	skipper := reader.Fork()
	for _, item := range items {
		for _, r := range []*FeedReader{reader, skipper} {
			got, _, err := r.Peek(view)
			must(t, err)
			if got != item.header {
				t.Fatalf("got the header %+v, want %+v", got, item.header)
			}
		}
		skipper.Skip()
		for i, want := range item.messages {
			if i == len(item.messages)-1 {
				want.End = item.header.End
			}
			got, _, err := reader.Next(view)
			must(t, err)
			if !reflect.DeepEqual(got, want) {
				t.Fatalf("item %s, entry %d: got %d bytes at %s, and the end %s",
					item.header.End, i, len(got.Data), got.LSN, got.End)
			}
		}
	}
	return reader
}

func formatOf(t *testing.T, fs vfs.FS) int {
	t.Helper()
	version, err := readFormat(fs, "")
	must(t, err)
	return version
}

func TestAPowerCutDuringTheMigration(t *testing.T) {
	old, items := format1Directory(t)
	added := modelItem{end: 1000, sizes: []int{9}, version: 1}
	start := func(fs vfs.FS) {
		before := formatOf(t, fs)
		s := openFormat1(t, fs)
		log, err := s.OpenFeedLog(testFeed)
		must(t, err)
		if before == 1 && log.View().End != 800 {
			t.Errorf("a directory that says format 1 has a log up to %s", log.View().End)
		}
		addItems(t, log, []modelItem{added})
		must(t, readItem(t, checkFormat1(t, log, items), log.View(), added))
		faults, err := s.Verify(t.Context(), func(uint64, uint64) {})
		must(t, err)
		if len(faults)+len(s.Damage()) > 0 || formatOf(t, fs) != 2 {
			t.Errorf("format %d, with %q and %+v", formatOf(t, fs), faults, s.Damage())
		}
		must(t, errors.Join(log.Close(), s.Close()))
	}
	seen := map[int]bool{}
	for _, fs := range powerCuts(old, 1, start) {
		seen[formatOf(t, fs)] = true
		start(fs)
	}
	if len(seen) != 2 {
		t.Errorf("the power was cut only in the formats %v", seen)
	}
}

func TestVerifyDoesNotMigrate(t *testing.T) {
	fs, items := format1Directory(t)
	s, err := open(fs, "", Options{Log: zap.NewNop(), ReadOnly: true, DescribeFormat1: protocol.DescribePgoutputItem})
	must(t, err)
	log, err := s.OpenFeedLog(testFeed)
	must(t, err)
	checkFormat1(t, log, items)
	faults, err := s.Verify(t.Context(), func(uint64, uint64) {})
	must(t, errors.Join(err, log.Close(), s.Close()))
	content, _ := readFile(fs, formatFile)
	if len(faults)+len(s.Damage()) > 0 || !bytes.Equal(content, []byte("1\n")) {
		t.Errorf("format %q, with %q", content, faults)
	}
}

func TestFormat1WithoutADescriberIsNotDamage(t *testing.T) {
	fs, _ := format1Directory(t)
	s := openMem(t, fs)
	log, err := s.OpenFeedLog(testFeed)
	must(t, err)
	defer func() { must(t, errors.Join(log.Close(), s.Close())) }()
	reader, err := log.Reader(testFeed.Begin)
	must(t, err)
	if _, _, err := reader.Peek(log.View()); !errors.Is(err, errNoDescriber) || Damaged(err) {
		t.Errorf("got %v", err)
	}
}

func TestItemsOfFormat1AreCopiedAndCut(t *testing.T) {
	fs, items := format1Directory(t)
	s := openFormat1(t, fs)
	log, err := s.OpenFeedLog(testFeed)
	must(t, err)
	aside, err := s.CreateFeedLog(Feed{ID: 2, Begin: 200})
	must(t, err)
	defer func() { must(t, errors.Join(aside.Close(), log.Close(), s.Close())) }()

	first, err := log.FirstItem(t.Context(), 200)
	must(t, err)
	if first != 392 {
		t.Errorf("the first item with changes is at %s", first)
	}
	must(t, errors.Join(log.CopyTo(t.Context(), aside), log.Cut(300)))
	added := modelItem{end: 400, sizes: []int{9}, version: 1}
	addItems(t, log, []modelItem{added})

	checkFormat1(t, aside, items[1:])
	must(t, readItem(t, checkFormat1(t, log, items[:2]), log.View(), added))
}
