package spool

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
)

// writeMessages appends logical messages of random sizes, each ending 10 after the one before, and returns their ends.
func writeMessages(t *testing.T, log *feedlog.Log, rng *rand.Rand, n int) (ends []protocol.LSN) {
	t.Helper()
	w := log.Writer()
	for range n {
		end := w.End() + 10
		if rng.IntN(4) > 0 {
			must(t, w.Add(end, make([]byte, []int{1, 1, 9000, 2 * spooltest.MaxWholeEntry}[rng.IntN(4)])))
			must(t, w.Finish(feedlog.Item{Kind: feedlog.ItemMessage, Position: end - 1, End: end}))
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

func itemEnds(t *testing.T, log *feedlog.Log) (ends []protocol.LSN) {
	t.Helper()
	view := log.View()
	reader, err := log.Reader(view.Start)
	must(t, err)
	for {
		e, found, err := reader.Next(view)
		must(t, err)
		if !found {
			return ends
		}
		if e.End != 0 {
			ends = append(ends, e.End)
		}
	}
}

func TestACutKeepsWhatLiesBeforeItThroughAPowerCut(t *testing.T) {
	for seed := range spooltest.Seeds(20) {
		mem, rng := vfs.NewCrashableMem(), rand.New(rand.NewPCG(seed, 0))
		s := openMem(t, mem)
		log := spooltest.CreateFeed(t, s)
		ends := writeMessages(t, log, rng, 12)
		must(t, log.Trim(spooltest.Feed.Begin+protocol.LSN(rng.IntN(40))))
		start := log.View().Start
		fork := start + 10*protocol.LSN(rng.IntN(int(log.View().End-start)/10))
		aside, err := s.FeedLogs().Create(catalog.Feed{ID: 2, Begin: fork})
		must(t, err)
		must(t, log.CopyTo(t.Context(), aside))
		must(t, log.Cut(fork))

		want := slices.DeleteFunc(slices.Clone(ends), func(end protocol.LSN) bool { return end <= start || end > fork })
		lost := slices.DeleteFunc(ends, func(end protocol.LSN) bool { return end <= fork })
		if got := itemEnds(t, aside); !slices.Equal(got, lost) {
			t.Errorf("seed %d: set aside %v, want %v", seed, got, lost)
		}
		crashed := openMem(t, mem.CrashClone(vfs.CrashCloneCfg{}))
		again, err := crashed.FeedLogs().Open(spooltest.Feed)
		must(t, err)
		for _, l := range []*feedlog.Log{log, again} {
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
