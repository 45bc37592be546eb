package spool

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/walrelay/walrelay/protocol"
)

var testFeed = Feed{ID: 1, Begin: 100}

// modelItem is an item that ends at end, or without messages an idle position. Its
// messages all have end for their LSN.
type modelItem struct {
	end   protocol.LSN
	sizes []int
	// version, unless it is zero, has the item begin with references to that version of changingTable, and to steadyTable.
	version int
}

const changingTable, steadyTable = 7, 8

// modelDefinition returns a table's definition. Every fifth version is large enough to fill files.
func modelDefinition(table protocol.RelationID, version int) [][]byte {
	size := 100
	if version%5 == 4 {
		size = minDefinitionsFile / 2
	}
	return [][]byte{[]byte("type"), walBytes(firstTimeline, protocol.LSN(table)<<32+protocol.LSN(version)<<24, size)}
}

func (item modelItem) header() Item {
	return Item{
		Kind: ItemTransaction, Position: item.end - 1, End: item.end, FirstLSN: item.end / 2, XID: protocol.XID(item.end),
		Committed: time.UnixMicro(int64(item.end)), Replicated: item.version == 1, Origin: map[int]string{1: "elsewhere"}[item.version],
	}
}

func (item modelItem) finish(w *FeedWriter) error {
	if len(item.sizes) == 0 {
		return w.Advance(item.end)
	}
	return w.Finish(item.header())
}

func (item modelItem) message(i int) []byte {
	return walBytes(firstTimeline, item.end<<24+protocol.LSN(i)<<8, item.sizes[i])
}

func (item modelItem) addTo(w *FeedWriter) (err error) {
	if item.version != 0 {
		err = w.Define(changingTable, modelDefinition(changingTable, item.version))
		if !w.Defined(steadyTable) {
			err = errors.Join(err, w.Define(steadyTable, modelDefinition(steadyTable, 1)))
		}
		err = errors.Join(err, w.Use(steadyTable))
	}
	for i := range item.sizes {
		err = errors.Join(err, w.Add(item.end, item.message(i)))
	}
	return err
}

func randomItem(rng *rand.Rand, end protocol.LSN) modelItem {
	item := modelItem{end: end}
	for range []int{0, 1, 3, 3, 40}[rng.IntN(5)] {
		item.sizes = append(item.sizes, 1+rng.IntN([]int{50, 50, 20_000}[rng.IntN(3)]))
	}
	if rng.IntN(25) == 0 {
		item.sizes = append(item.sizes, maxWholeEntry+rng.IntN(maxWholeEntry))
	}
	if len(item.sizes) > 0 {
		item.version = rng.IntN(4 + rng.IntN(8)/7) // The large one is rare.
	}
	return item
}

func createFeed(t *testing.T, s *Spool) *FeedLog {
	t.Helper()
	must(t, s.Catalog().AddFeed(testFeed))
	log, err := s.CreateFeedLog(testFeed)
	must(t, err)
	return log
}

// checkFeed reads from pos on, and expects the model's whole items up to the log's end.
func checkFeed(t *testing.T, log *FeedLog, pos protocol.LSN, model []modelItem) {
	t.Helper()
	view := log.View()
	reader, err := log.Reader(pos)
	must(t, err)
	from := reader.Reached()
	for _, item := range model {
		if item.end > from && item.end <= view.End && len(item.sizes) > 0 {
			must(t, readItem(t, reader, view, item))
		}
	}
	if _, found, err := reader.Next(view); found || err != nil || reader.Reached() != view.End || from > pos {
		t.Fatalf("from %s for %s, up to %s of %s: more %t, error %v", from, pos, reader.Reached(), view.End, found, err)
	}
}

// readItem expects the reader's next item to be the model's, as far as it can be read.
func readItem(t *testing.T, reader *FeedReader, view *FeedView, item modelItem) error {
	t.Helper()
	header, found, err := reader.Peek(view)
	if err != nil {
		return err
	}
	if header.Received = (time.Time{}); !found || header != item.header() {
		t.Fatalf("got the header %+v, want %+v", header, item.header())
	}
	if item.version != 0 {
		for _, want := range [][][]byte{modelDefinition(changingTable, item.version), modelDefinition(steadyTable, 1)} {
			e, _, err := reader.Next(view)
			if err != nil {
				return err
			}
			got, err := reader.log.Definition(*e.Definition)
			if err != nil {
				return err
			}
			if !slices.EqualFunc(got, want, bytes.Equal) {
				t.Fatalf("item %s has another definition of table %d", item.end, e.Definition.Table)
			}
		}
	}
	for i, size := range item.sizes {
		var got []byte
		for len(got) < size {
			e, found, err := reader.Next(view)
			if err != nil {
				return err
			}
			last := i == len(item.sizes)-1 && len(got)+len(e.Data) == size
			if !found || e.LSN != item.end || (e.Size == size) != (got == nil) || (e.End == item.end) != last {
				t.Fatalf("item %s, message %d: got %d of %d bytes at %s, and the end %s", item.end, i, len(e.Data), e.Size, e.LSN, e.End)
			}
			got = append(got, e.Data...)
		}
		if !bytes.Equal(got, item.message(i)) {
			t.Fatalf("item %s, message %d differs", item.end, i)
		}
	}
	return nil
}

// TestFeedCrashLeavesWholeItems cuts the power before random file operations, during a
// random mix of items, commits, trims and lost connections.
func TestFeedCrashLeavesWholeItems(t *testing.T) {
	type crash struct {
		fs           *vfs.MemFS
		acknowledged protocol.LSN
	}
	total := 0
	for seed := range seeds(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			var (
				mem, taken = &crashableFS{MemFS: vfs.NewCrashableMem()}, make(chan crash, 15)
				current    atomic.Pointer[FeedLog]
				ops        atomic.Uint64
			)
			s := openMem(t, errorfs.Wrap(mem, errorfs.InjectorFunc(func(op errorfs.Op) error {
				log, rng := current.Load(), rand.New(rand.NewPCG(seed, ops.Add(1)))
				if log != nil && op.Kind.ReadOrWrite() == errorfs.OpIsWrite && rng.IntN(16) == 0 && len(taken) < cap(taken)-4 {
					end := log.View().End
					taken <- crash{mem.clone(vfs.CrashCloneCfg{UnsyncedDataPercent: 50 * rng.IntN(3), RNG: rng}), end}
				}
				return nil
			})))
			log := createFeed(t, s)
			current.Store(log)
			model, trimmedTo := writeRandomFeed(t, log, rand.New(rand.NewPCG(seed, 0)))
			current.Store(nil)
			must(t, errors.Join(log.Close(), s.Close()))

			for total += len(taken); len(taken) > 0; {
				c := <-taken
				s := openMem(t, c.fs)
				log, err := s.OpenFeedLog(testFeed)
				must(t, err)
				view := log.View()
				if view.End < c.acknowledged || view.Start > trimmedTo {
					t.Fatalf("recovered [%s, %s), but %s was acknowledged and trims reached %s", view.Start, view.End, c.acknowledged, trimmedTo)
				}
				// Whatever comes next takes the place of what was half written.
				next, w := modelItem{end: view.End + 1, sizes: []int{blockSize, 9}, version: 2}, log.Writer()
				must(t, errors.Join(next.addTo(w), next.finish(w), w.Close()))
				kept := slices.DeleteFunc(slices.Clone(model), func(item modelItem) bool { return item.end > view.End })
				checkFeed(t, log, view.Start, append(kept, next))
				must(t, errors.Join(log.Close(), s.Close()))
			}
		})
	}
	if total < 3*int(seeds(12)) {
		t.Errorf("only %d crashes were simulated", total)
	}
}

func writeRandomFeed(t *testing.T, log *FeedLog, rng *rand.Rand) (model []modelItem, trimmedTo protocol.LSN) {
	w, trimmedTo := log.Writer(), testFeed.Begin
	for range 60 {
		item := randomItem(rng, w.End()+10)
		must(t, item.addTo(w))
		if rng.IntN(8) == 0 {
			must(t, w.Close())
			w = log.Writer()
			continue
		}
		must(t, item.finish(w))
		model = append(model, item)
		view := log.View()
		pos := view.Start + protocol.LSN(rng.Uint64N(uint64(view.End-view.Start)+1))
		switch rng.IntN(8) {
		case 0:
			trimmedTo = max(trimmedTo, pos)
			must(t, log.Trim(pos))
		case 1:
			checkFeed(t, log, pos, model)
		case 2, 3, 4:
			must(t, w.Commit())
		}
	}
	must(t, w.Close())
	checkFeed(t, log, log.View().Start, model)
	return model, trimmedTo
}

func TestFeedKnowsWhenItemsArrived(t *testing.T) {
	s := openMem(t, vfs.NewMem())
	log := createFeed(t, s)
	defer func() { must(t, errors.Join(log.Close(), s.Close())) }()
	w, before := log.Writer(), map[protocol.LSN]time.Time{}
	for end := protocol.LSN(200); end < 1000; end += 100 {
		// The clock must tick, at the log's resolution.
		for start := time.Now(); time.Since(start) < 2*time.Microsecond; {
			before[w.End()] = time.Now().Truncate(time.Microsecond)
		}
		item := modelItem{end: end, sizes: []int{int(end) * 150, int(end) * 150, 1}}
		must(t, errors.Join(item.addTo(w), item.finish(w), w.Commit()))
	}
	must(t, w.Close())

	before[900] = time.Now().Add(time.Hour)
	for want, limit := range before {
		if got, err := log.ReceivedBefore(limit); got != want || err != nil {
			t.Errorf("got %s, %v; want %s", got, err, want)
		}
	}
	must(t, log.Trim(protocol.MaxLSN))
	if _, err := log.Reader(799); log.View().Start != 800 || !errors.Is(err, ErrMissing) {
		t.Errorf("the log starts at %s, and reading before that gives %v", log.View().Start, err)
	}
}

func TestOnlyDeletedFeedsAreRemovedAtStart(t *testing.T) {
	mem := vfs.NewMem()
	s := openMem(t, mem)
	must(t, errors.Join(createFeed(t, s).Close(), s.catalog.remove(feedKey(1)), mem.MkdirAll("feeds/2", 0o700), s.Close()))
	s = openMem(t, mem)
	defer func() { must(t, s.Close()) }()
	names, err := mem.List(feedsDir)
	next, nextErr := s.Catalog().NextFeedID()
	if !slices.Equal(names, []string{"2"}) || next != 2 {
		t.Errorf("logs %v, next number %d, errors %v, %v", names, next, err, nextErr)
	}
}
