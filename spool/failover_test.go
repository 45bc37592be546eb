package spool

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// writeMessages appends logical messages of random sizes, each ending 10 after the one before, and returns their ends.
func writeMessages(t *testing.T, log *FeedLog, rng *rand.Rand, n int) (ends []protocol.LSN) {
	t.Helper()
	w := log.Writer()
	for range n {
		end := w.End() + 10
		if rng.IntN(4) > 0 {
			must(t, w.Add(end, make([]byte, []int{1, 1, 9000, 2 * maxWholeEntry}[rng.IntN(4)])))
			must(t, w.Finish(Item{Kind: ItemMessage, Position: end - 1, End: end}))
			ends = append(ends, end)
		} else {
			must(t, w.Advance(end))
		}
		if rng.IntN(6) == 0 {
			must(t, w.Commit())
		}
	}
	must(t, w.Close())
	return ends
}

func itemEnds(t *testing.T, log *FeedLog) (ends []protocol.LSN) {
	t.Helper()
	view := log.View()
	reader, err := log.Reader(view.Start)
	must(t, err)
	for {
		e, found, err := reader.Next(view)
		if must(t, err); !found {
			return ends
		}
		if e.End != 0 {
			ends = append(ends, e.End)
		}
	}
}

func TestACutKeepsWhatLiesBeforeItThroughAPowerCut(t *testing.T) {
	for seed := range seeds(20) {
		mem, rng := vfs.NewCrashableMem(), rand.New(rand.NewPCG(seed, 0))
		s := openMem(t, mem)
		log := createFeed(t, s)
		ends := writeMessages(t, log, rng, 12)
		must(t, log.Trim(testFeed.Begin+protocol.LSN(rng.IntN(40))))
		start := log.View().Start
		fork := start + 10*protocol.LSN(rng.IntN(int(log.View().End-start)/10))
		aside, err := s.CreateFeedLog(Feed{ID: 2, Begin: fork})
		must(t, err)
		must(t, log.CopyTo(t.Context(), aside))
		must(t, log.Cut(fork))

		want := slices.DeleteFunc(slices.Clone(ends), func(end protocol.LSN) bool { return end <= start || end > fork })
		lost := slices.DeleteFunc(ends, func(end protocol.LSN) bool { return end <= fork })
		if got := itemEnds(t, aside); !slices.Equal(got, lost) {
			t.Errorf("seed %d: set aside %v, want %v", seed, got, lost)
		}
		crashed := openMem(t, mem.CrashClone(vfs.CrashCloneCfg{}))
		again, err := crashed.OpenFeedLog(testFeed)
		must(t, err)
		for _, l := range []*FeedLog{log, again} {
			if view := l.View(); view.Start != start || view.End != fork {
				t.Errorf("seed %d: it has %d to %d, want %d to %d", seed, view.Start, view.End, start, fork)
			}
			all := append(slices.Clone(want), writeMessages(t, l, rng, 6)...)
			if got := itemEnds(t, l); !slices.Equal(got, all) {
				t.Errorf("seed %d, fork %d: got %v, want %v", seed, fork, got, all)
			}
			must(t, l.Close())
		}
		must(t, aside.Close())
		must(t, s.Close())
		must(t, crashed.Close())
	}
}

func TestAMirrorsCatalogFollowsByChangesOrAsAWhole(t *testing.T) {
	first, mirror := openMem(t, vfs.NewMem()), openMem(t, vfs.NewMem())
	defer func() { must(t, first.Close()); must(t, mirror.Close()) }()
	from, to := first.Catalog(), mirror.Catalog()
	must(t, to.ChangeSlots(SlotChanges{Put: []Slot{{Name: "stale"}}}))
	must(t, to.PutUpstream(Upstream{Slot: "mirror"}))
	dump := func(c *Catalog) string {
		slots, err1 := c.Slots()
		skips, err2 := c.Skips(1)
		entries, err3 := c.AuditAfter(0)
		feeds, err4 := c.Feeds()
		next, err5 := c.NextFeedID()
		return fmt.Sprint(slots, skips, entries, feeds, next, err1, err2, err3, err4, err5)
	}
	var has Version
	for round, want := range []int{1, 4, 2, 4} {
		size := []int{1, 1, journalSize, 1}[round]
		must(t, from.DeleteGate(1))
		skips := []feedback.Skip{{Position: protocol.LSN(1 + round), Whole: true}}
		must(t, from.PutGate(Gate{ID: 1}, skips, AuditEntry{What: strings.Repeat("x", size)}))
		slot := Slot{Name: protocol.SlotName(fmt.Sprint("s", round))}
		must(t, from.ChangeSlots(SlotChanges{Put: []Slot{slot}, Delete: []protocol.SlotName{"s0"}}))
		must(t, from.AddFeed(Feed{ID: feedback.FeedID(1 + round)}))
		must(t, from.PutUpstream(Upstream{Slot: "first"}))
		changes, now, err := from.ChangesSince(has)
		must(t, err)
		must(t, to.Apply(changes))
		if len(changes) != want || dump(to) != dump(from) {
			t.Fatalf("round %d: %d changes gave %.300s", round, len(changes), dump(to))
		}
		has = now
	}
	if own, err := to.Upstream(); err != nil || !reflect.DeepEqual(own, Upstream{Slot: "mirror"}) {
		t.Errorf("its own record: %+v, %v", own, err)
	}
}
