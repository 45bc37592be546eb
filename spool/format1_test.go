package spool

import (
	"bytes"
	"encoding/binary"
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/internal/store"
)

func openFormat1(t *testing.T, fs vfs.FS) *Spool {
	t.Helper()
	s, err := open(fs, "", Options{Log: zap.NewNop(), DescribeFormat1: protocol.DescribePgoutputItem})
	must(t, err)
	return s
}

// format1Item is an item's entries, and the header that they should be given.
type format1Item struct {
	header   feedlog.Item
	messages []feedlog.Entry
}

// format1Transaction returns a transaction with rows of those sizes. An empty origin is none.
func format1Transaction(end protocol.LSN, origin string, rows ...int) (item format1Item) {
	item.header = feedlog.Item{
		Kind: feedlog.ItemTransaction, Position: end - 8, End: end, FirstLSN: end - 50, XID: protocol.XID(end),
		Committed: time.Unix(1e9+int64(end), 0), Received: time.Unix(2e9+int64(end), 0),
		Empty: len(rows) == 0, Replicated: origin != "", Origin: origin,
	}
	add := func(lsn protocol.LSN, data []byte) {
		for size := len(data); len(data) > 0; size = 0 {
			n := len(data)
			if n > spooltest.MaxWholeEntry {
				n = 2 * spooltest.BlockSize
			}
			item.messages, data = append(item.messages, feedlog.Entry{LSN: lsn, Size: size, Data: data[:n]}), data[n:]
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

// blockKey returns the key of a block in a feed's log, which both formats share.
func blockKey(from protocol.LSN, part uint32) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(nil, uint64(from)), part)
}

// blockTrailerLen is the length of the end LSN and the time that follow a block's content.
const blockTrailerLen = 16

// writeFormat1 stores items as format 1 did: together in a block, or one in parts, of which the last may be empty.
// The log must end at from. Unless finished is set, the last block is left out.
func writeFormat1(t *testing.T, log *feedlog.Log, from protocol.LSN, items []format1Item, finished bool) {
	t.Helper()
	batch, last := log.Checker().DB.NewBatch(), items[len(items)-1].header
	var (
		content []byte
		part    uint32
	)
	addBlock := func(end protocol.LSN, received time.Time) {
		value := binary.BigEndian.AppendUint64(content, uint64(end))
		value = binary.BigEndian.AppendUint64(value, uint64(received.UnixMicro()))
		must(t, batch.Set(blockKey(from, part), value, nil))
		content, part = nil, part+1
	}
	for _, item := range items {
		for _, m := range item.messages {
			content = binary.AppendUvarint(binary.AppendUvarint(content, uint64(m.Size)), uint64(len(m.Data)))
			content = append(binary.BigEndian.AppendUint64(content, uint64(m.LSN)), m.Data...)
			if len(content) >= spooltest.BlockSize {
				addBlock(0, last.Received.Add(-time.Minute))
			}
		}
	}
	if finished {
		addBlock(last.End, last.Received)
	}
	must(t, errors.Join(batch.Commit(pebble.Sync), batch.Close()))
}

// format1Directory returns a directory of format 1 as a crash left it, within a large transaction, and its whole items.
func format1Directory(t *testing.T) (*vfs.MemFS, []format1Item) {
	message := append(binary.BigEndian.AppendUint64([]byte("M\x00"), 450), "prefix\x00\x00\x00\x00\x00"...)
	shared := []format1Item{
		format1Transaction(200, "", 10), format1Transaction(300, ""), format1Transaction(400, "elsewhere", 5, 5),
		{
			feedlog.Item{Kind: feedlog.ItemMessage, Position: 449, End: 450, FirstLSN: 449},
			[]feedlog.Entry{{LSN: 450, Size: len(message), Data: message}},
		},
	}
	for i := range shared {
		shared[i].header.Received = time.Unix(2e9, 0)
	}
	blocks := [][]format1Item{
		shared,
		{format1Transaction(600, "elsewhere", spooltest.BlockSize, 2*spooltest.MaxWholeEntry, 9)},
		{format1Transaction(700, "", spooltest.BlockSize-100)}, // Its commit fills the first part, so the second is empty.
		{format1Transaction(800, "", 1)},
	}
	mem := &spooltest.CrashableFS{MemFS: vfs.NewCrashableMem()}
	s := openFormat1(t, mem)
	log, at := spooltest.CreateFeed(t, s), spooltest.Feed.Begin
	for _, items := range blocks {
		writeFormat1(t, log, at, items, true)
		at = items[len(items)-1].header.End
	}
	must(t, log.Checker().DB.Scan(blockKey(600, 0), blockKey(700, 0), func(iter *pebble.Iterator) error {
		found := iter.Last()
		if !found || !bytes.Equal(iter.Key(), blockKey(600, 1)) || len(iter.Value()) != blockTrailerLen {
			t.Fatalf("the item ends in block %x, with %d bytes", iter.Key(), len(iter.Value())-blockTrailerLen)
		}
		return nil
	}))
	writeFormat1(t, log, at, []format1Item{format1Transaction(900, "", spooltest.BlockSize, spooltest.BlockSize)}, false)
	must(t, store.WriteFile(mem, formatFile, []byte("1\n")))
	crashed := mem.Clone(vfs.CrashCloneCfg{})
	must(t, errors.Join(log.Close(), s.Close()))
	return crashed, slices.Concat(blocks...)
}

// checkFormat1 expects a log to begin with those items.
func checkFormat1(t *testing.T, log *feedlog.Log, items []format1Item) *feedlog.Reader {
	t.Helper()
	view := log.View()
	reader, err := log.Reader(view.Start)
	must(t, err)
	skipper := reader.Fork()
	for _, item := range items {
		for _, r := range []*feedlog.Reader{reader, skipper} {
			got, _, err := r.Peek(view)
			must(t, err)
			if got != item.header {
				t.Fatalf("got the header %+v, want %+v", got, item.header)
			}
		}
		skipper.Release()
		skipper.Skip()
		for i, want := range item.messages {
			if i == len(item.messages)-1 {
				want.End = item.header.End
			}
			reader.Release()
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
	added := spooltest.Item{End: 1000, Sizes: []int{9}, Version: 1}
	start := func(fs vfs.FS) {
		before := formatOf(t, fs)
		s := openFormat1(t, fs)
		log, err := s.FeedLogs().Open(spooltest.Feed)
		must(t, err)
		if before == 1 && log.View().End != 800 {
			t.Errorf("a directory that says format 1 has a log up to %s", log.View().End)
		}
		spooltest.AddItems(t, log, []spooltest.Item{added})
		must(t, spooltest.ReadItem(t, log, checkFormat1(t, log, items), log.View(), added))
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
	log, err := s.FeedLogs().Open(spooltest.Feed)
	must(t, err)
	checkFormat1(t, log, items)
	faults, err := s.Verify(t.Context(), func(uint64, uint64) {})
	must(t, errors.Join(err, log.Close(), s.Close()))
	content, _ := store.ReadFile(fs, formatFile)
	if len(faults)+len(s.Damage()) > 0 || !bytes.Equal(content, []byte("1\n")) {
		t.Errorf("format %q, with %q", content, faults)
	}
}

func TestFormat1WithoutADescriberIsNotDamage(t *testing.T) {
	fs, _ := format1Directory(t)
	s := openMem(t, fs)
	log, err := s.FeedLogs().Open(spooltest.Feed)
	must(t, err)
	defer func() { must(t, errors.Join(log.Close(), s.Close())) }()
	reader, err := log.Reader(spooltest.Feed.Begin)
	must(t, err)
	_, _, err = reader.Peek(log.View())
	if err == nil || !strings.Contains(err.Error(), "opened without DescribeFormat1") || damage.Is(err) {
		t.Errorf("got %v", err)
	}
}

func TestItemsOfFormat1AreCopiedAndCut(t *testing.T) {
	fs, items := format1Directory(t)
	s := openFormat1(t, fs)
	log, err := s.FeedLogs().Open(spooltest.Feed)
	must(t, err)
	aside, err := s.FeedLogs().Create(catalog.Feed{ID: 2, Begin: 200})
	must(t, err)
	defer func() { must(t, errors.Join(aside.Close(), log.Close(), s.Close())) }()

	first, err := log.FirstItem(t.Context(), 200)
	must(t, err)
	if first != 392 {
		t.Errorf("the first item with changes is at %s", first)
	}
	must(t, errors.Join(log.CopyTo(t.Context(), aside), log.Cut(300)))
	added := spooltest.Item{End: 400, Sizes: []int{9}, Version: 1}
	spooltest.AddItems(t, log, []spooltest.Item{added})

	checkFormat1(t, aside, items[1:])
	must(t, spooltest.ReadItem(t, log, checkFormat1(t, log, items[:2]), log.View(), added))
}
