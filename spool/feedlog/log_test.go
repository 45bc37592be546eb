package feedlog_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/internal/store"
)

func TestFeedKnowsWhenItemsArrived(t *testing.T) {
	s := spooltest.NewParts(t, vfs.NewMem())
	log := spooltest.CreateFeed(t, s)
	defer func() { must(t, log.Close()) }()
	w, before := log.Writer(), map[protocol.LSN]time.Time{}
	for end := protocol.LSN(200); end < 1000; end += 100 {
		// The clock must tick, at the log's resolution.
		for start := time.Now(); time.Since(start) < 2*time.Microsecond; {
			before[w.End()] = time.Now().Truncate(time.Microsecond)
		}
		item := spooltest.Item{End: end, Sizes: []int{int(end) * 150, int(end) * 150, 1}}
		must(t, errors.Join(item.AddTo(w), item.Finish(w), w.Commit()))
	}
	must(t, w.Close())

	before[900] = time.Now().Add(time.Hour)
	for want, limit := range before {
		if got, err := log.ReceivedBefore(limit); got != want || err != nil {
			t.Errorf("got %s, %v; want %s", got, err, want)
		}
	}
	must(t, log.Trim(protocol.MaxLSN))
	if _, err := log.Reader(799); log.View().Start != 800 || !errors.Is(err, damage.ErrMissing) {
		t.Errorf("the log starts at %s, and reading before that gives %v", log.View().Start, err)
	}
}

// TestAnItemIsReceivedWithItsLastByte also reads each item twice through a fork, or skips it.
func TestAnItemIsReceivedWithItsLastByte(t *testing.T) {
	s := spooltest.NewParts(t, vfs.NewMem())
	log, rng := spooltest.CreateFeed(t, s), rand.New(rand.NewPCG(1, 2))
	defer func() { must(t, log.Close()) }()
	w := log.Writer()
	var items []spooltest.Item
	finished := map[protocol.LSN]time.Time{}
	for end := spooltest.Feed.Begin + 1; len(items) < 200; end++ {
		item := spooltest.RandomItem(rng, end)
		must(t, item.AddTo(w))
		finished[end] = time.Now().Truncate(time.Microsecond)
		must(t, item.Finish(w))
		if len(item.Sizes) > 0 {
			items = append(items, item)
		}
	}
	must(t, w.Close())

	reader, err := log.Reader(spooltest.Feed.Begin)
	must(t, err)
	view, large := log.View(), 0
	for i, item := range items {
		header, _, err := reader.Peek(view)
		must(t, err)
		if header.End != item.End || header.Received.Before(finished[item.End]) {
			t.Fatalf("item %s, finished at %s: got %s, received at %s",
				item.End, finished[item.End], header.End, header.Received)
		}
		if reader.InLargeItem() {
			large++
		}
		must(t, spooltest.ReadItem(t, log, reader.Fork(), view, item))
		if i%2 == 0 {
			reader.Skip()
		} else {
			must(t, spooltest.ReadItem(t, log, reader, view, item))
		}
	}
	if large < 2 {
		t.Errorf("only %d items had blocks of their own", large)
	}
}

// If a writer cannot discard its half-written item, the next one must not leave parts of that behind its own.
func TestAFailedDiscardIsRepeated(t *testing.T) {
	var failing atomic.Bool
	s := spooltest.NewParts(t, errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
		if failing.Load() && op.Kind == errorfs.OpCreate && strings.HasPrefix(op.Path, store.IncomingDir) {
			return syscall.EMFILE
		}
		return nil
	})))
	log := spooltest.CreateFeed(t, s)
	defer func() { must(t, log.Close()) }()
	w := log.Writer()
	large := spooltest.Item{End: 200, Sizes: slices.Repeat([]int{spooltest.BlockSize}, 4)}
	must(t, errors.Join(large.AddTo(w), w.Commit()))
	failing.Store(true)
	if err := w.Close(); !errors.Is(err, syscall.EMFILE) {
		t.Fatalf("the discard gave %v", err)
	}
	failing.Store(false)

	items := []spooltest.Item{{End: 200, Sizes: []int{spooltest.BlockSize, 9}}}
	spooltest.AddItems(t, log, items)

	reader, err := log.Reader(spooltest.Feed.Begin)
	must(t, err)
	_, _, err = reader.Peek(log.View())
	must(t, err)
	spooltest.CheckFeed(t, log, spooltest.Feed.Begin, items)
}

// Where damage keeps a half-written item from being discarded, the log's end lies just past its beginning.
func TestAHalfWrittenItemIsNotBegun(t *testing.T) {
	s := spooltest.NewParts(t, vfs.NewMem())
	log := spooltest.CreateFeed(t, s)
	w := spooltest.HalfWrite(t, log)
	defer func() { must(t, errors.Join(w.Close(), log.Close())) }()
	log.LoseEnd()

	reader, err := log.Reader(spooltest.Feed.Begin)
	must(t, err)
	if _, found, err := reader.Peek(log.View()); found || protocol.CodeOf(err) != protocol.DataCorrupted {
		t.Errorf("found %t, %v", found, err)
	}
	must(t, log.Checker().InspectDoubts(t.Context()))
	if found := log.Checker().Damage(); len(found) != 1 || found[0].From != spooltest.Feed.Begin {
		t.Errorf("the damage is %+v", found)
	}
}
