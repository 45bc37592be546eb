package spooltest

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// These sizes copy those of package feedlog, where a test keeps them equal.
const (
	BlockSize          = 64 << 10
	MaxWholeEntry      = 1 << 20
	MinDefinitionsFile = 1 << 20
)

// Feed is the record of the feed that most tests write to.
var Feed = catalog.Feed{ID: 1, Begin: 100}

// Item is the model of an item that ends at End, or of an idle position if it has no messages. Its messages all have
// End for their LSN.
type Item struct {
	End protocol.LSN
	// Sizes has the length of each message.
	Sizes []int
	// Version, unless it is zero, has the item begin with references to that version of ChangingTable, and to SteadyTable.
	Version int
}

// The tables that items refer to.
const (
	ChangingTable = 7 // It has many versions of its definition.
	SteadyTable   = 8 // It has only one.
)

// Definition returns a table's definition. Every fifth version is large enough to fill files.
func Definition(table protocol.RelationID, version int) [][]byte {
	size := 100
	if version%5 == 4 {
		size = MinDefinitionsFile / 2
	}
	return [][]byte{[]byte("type"), WALBytes(FirstTimeline, protocol.LSN(table)<<32+protocol.LSN(version)<<24, size)}
}

func (item Item) header() feedlog.Item {
	return feedlog.Item{
		Kind: feedlog.ItemTransaction, Position: item.End - 1, End: item.End, FirstLSN: item.End / 2,
		XID: protocol.XID(item.End), Committed: time.UnixMicro(int64(item.End)),
		Replicated: item.Version == 1, Origin: map[int]string{1: "elsewhere"}[item.Version],
	}
}

// Finish closes the item in a writer, after AddTo.
func (item Item) Finish(w *feedlog.Writer) error {
	if len(item.Sizes) == 0 {
		return w.Advance(item.End)
	}
	return w.Finish(item.header())
}

func (item Item) message(i int) []byte {
	return WALBytes(FirstTimeline, item.End<<24+protocol.LSN(i)<<8, item.Sizes[i])
}

// AddTo adds the item's definitions and messages to a writer, and leaves the item open.
func (item Item) AddTo(w *feedlog.Writer) (err error) {
	if item.Version != 0 {
		err = w.Define(ChangingTable, Definition(ChangingTable, item.Version))
		if !w.Defined(SteadyTable) {
			err = errors.Join(err, w.Define(SteadyTable, Definition(SteadyTable, 1)))
		}
		err = errors.Join(err, w.Use(SteadyTable))
	}
	for i := range item.Sizes {
		err = errors.Join(err, w.Add(item.End, item.message(i)))
	}
	return err
}

// RandomItem returns an item of any shape, from an idle position to one with a message in several pieces.
func RandomItem(rng *rand.Rand, end protocol.LSN) Item {
	item := Item{End: end}
	for range []int{0, 1, 3, 3, 40}[rng.IntN(5)] {
		item.Sizes = append(item.Sizes, 1+rng.IntN([]int{50, 50, 20_000}[rng.IntN(3)]))
	}
	if rng.IntN(25) == 0 {
		item.Sizes = append(item.Sizes, MaxWholeEntry+rng.IntN(MaxWholeEntry))
	}
	if len(item.Sizes) > 0 {
		item.Version = rng.IntN(4 + rng.IntN(8)/7) // The large one is rare.
	}
	return item
}

// Directory is a data directory that is open: a spool.Spool, or Parts.
type Directory interface {
	Catalog() *catalog.Catalog
	FeedLogs() *feedlog.Dir
}

// CreateFeed stores the record Feed and creates its log.
func CreateFeed(t *testing.T, s Directory) *feedlog.Log {
	t.Helper()
	must(t, s.Catalog().AddFeed(Feed))
	log, err := s.FeedLogs().Create(Feed)
	must(t, err)
	return log
}

// CheckFeed reads from pos on, and expects the model's whole items up to the log's end.
func CheckFeed(t *testing.T, log *feedlog.Log, pos protocol.LSN, model []Item) {
	t.Helper()
	view := log.View()
	reader, err := log.Reader(pos)
	must(t, err)
	from := reader.Reached()
	for _, item := range model {
		if item.End > from && item.End <= view.End && len(item.Sizes) > 0 {
			must(t, ReadItem(t, log, reader, view, item))
		}
	}
	if _, found, err := reader.Next(view); found || err != nil || reader.Reached() != view.End || from > pos {
		t.Fatalf("from %s for %s, up to %s of %s: more %t, error %v", from, pos, reader.Reached(), view.End, found, err)
	}
}

// ReadItem expects the reader's next item to equal the model. It returns the error of a read that fails.
func ReadItem(t *testing.T, log *feedlog.Log, reader *feedlog.Reader, view *feedlog.View, item Item) error {
	t.Helper()
	header, found, err := reader.Peek(view)
	if err != nil {
		return err
	}
	header.Received = (time.Time{})
	if !found || header != item.header() {
		t.Fatalf("got the header %+v, want %+v", header, item.header())
	}
	if item.Version != 0 {
		for _, want := range [][][]byte{Definition(ChangingTable, item.Version), Definition(SteadyTable, 1)} {
			e, _, err := reader.Next(view)
			if err != nil {
				return err
			}
			got, err := log.Definition(*e.Definition)
			if err != nil {
				return err
			}
			if !slices.EqualFunc(got, want, bytes.Equal) {
				t.Fatalf("item %s has another definition of table %d", item.End, e.Definition.Table)
			}
		}
	}
	for i, size := range item.Sizes {
		var got []byte
		for len(got) < size {
			e, found, err := reader.Next(view)
			if err != nil {
				return err
			}
			last := i == len(item.Sizes)-1 && len(got)+len(e.Data) == size
			if !found || got == nil && e.LSN != item.End || (e.Size == size) != (got == nil) || (e.End == item.End) != last {
				t.Fatalf("item %s, message %d: got %d of %d bytes at %s, and the end %s",
					item.End, i, len(e.Data), e.Size, e.LSN, e.End)
			}
			got = takeData(got, e.Data, reader)
		}
		if !bytes.Equal(got, item.message(i)) {
			t.Fatalf("item %s, message %d differs", item.End, i)
		}
	}
	return nil
}

// takeData appends the data that a reader has just returned. Of one in three long pieces it takes only half, and has
// the reader lose its memory before the rest.
func takeData(dst, data []byte, reader *feedlog.Reader) []byte {
	half := len(data) / 2
	if half <= 100 || (len(dst)+half)%3 != 0 {
		return append(dst, data...)
	}
	dst = append(dst, data[:half]...)
	reader.Unread(len(data) - half)
	reader.Release()
	return dst
}

// AddItems commits, one by one, those of the items that lie past the log's end.
func AddItems(t *testing.T, log *feedlog.Log, items []Item) {
	t.Helper()
	w := log.Writer()
	for _, item := range items {
		if item.End > w.End() {
			must(t, errors.Join(item.AddTo(w), item.Finish(w), w.Commit()))
		}
	}
	must(t, w.Close())
}

// VersionedItems returns an item for each version, the first of which ends 10 past from.
func VersionedItems(from protocol.LSN, versions ...int) (items []Item) {
	for i, version := range versions {
		items = append(items, Item{End: from + protocol.LSN(10*i+10), Sizes: []int{9}, Version: version})
	}
	return items
}

// HalfWrite makes the first parts of a large item durable, and returns the writer with that item still open.
func HalfWrite(t *testing.T, log *feedlog.Log) *feedlog.Writer {
	t.Helper()
	w := log.Writer()
	must(t, errors.Join(Item{End: w.End() + 10, Sizes: []int{BlockSize, BlockSize, 1}, Version: 1}.AddTo(w), w.Commit()))
	return w
}
