package spool

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// TestFeedCrashLeavesWholeItems cuts the power before random file operations, during a
// random mix of items, commits, trims and lost connections.
func TestFeedCrashLeavesWholeItems(t *testing.T) {
	type crash struct {
		fs           *vfs.MemFS
		acknowledged protocol.LSN
	}
	total := 0
	for seed := range spooltest.Seeds(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			var (
				mem, taken = &spooltest.CrashableFS{MemFS: vfs.NewCrashableMem()}, make(chan crash, 15)
				current    atomic.Pointer[feedlog.Log]
				ops        atomic.Uint64
			)
			s := openMem(t, errorfs.Wrap(mem, errorfs.InjectorFunc(func(op errorfs.Op) error {
				log, rng := current.Load(), rand.New(rand.NewPCG(seed, ops.Add(1)))
				if log != nil && op.Kind.ReadOrWrite() == errorfs.OpIsWrite && rng.IntN(16) == 0 && len(taken) < cap(taken)-4 {
					end := log.View().End
					taken <- crash{mem.Clone(vfs.CrashCloneCfg{UnsyncedDataPercent: 50 * rng.IntN(3), RNG: rng}), end}
				}
				return nil
			})))
			s.SetLean(seed%2 == 1)
			log := spooltest.CreateFeed(t, s)
			current.Store(log)
			model, trimmedTo := writeRandomFeed(t, log, rand.New(rand.NewPCG(seed, 0)))
			current.Store(nil)
			must(t, errors.Join(log.Close(), s.Close()))

			total += len(taken)
			for len(taken) > 0 {
				c := <-taken
				s := openMem(t, c.fs)
				log, err := s.FeedLogs().Open(spooltest.Feed)
				must(t, err)
				view := log.View()
				if view.End < c.acknowledged || view.Start > trimmedTo {
					t.Fatalf("recovered [%s, %s), but %s was acknowledged and trims reached %s",
						view.Start, view.End, c.acknowledged, trimmedTo)
				}
				// Whatever comes next takes the place of what was half written.
				next, w := spooltest.Item{End: view.End + 1, Sizes: []int{spooltest.BlockSize, 9}, Version: 2}, log.Writer()
				must(t, errors.Join(next.AddTo(w), next.Finish(w), w.Close()))
				kept := slices.DeleteFunc(slices.Clone(model), func(item spooltest.Item) bool { return item.End > view.End })
				spooltest.CheckFeed(t, log, view.Start, append(kept, next))
				must(t, errors.Join(log.Close(), s.Close()))
			}
		})
	}
	if total < 3*int(spooltest.Seeds(12)) {
		t.Errorf("only %d crashes were simulated", total)
	}
}

func writeRandomFeed(t *testing.T, log *feedlog.Log, rng *rand.Rand) (model []spooltest.Item, trimmedTo protocol.LSN) {
	w, trimmedTo := log.Writer(), spooltest.Feed.Begin
	for range 60 {
		item := spooltest.RandomItem(rng, w.End()+10)
		must(t, item.AddTo(w))
		if rng.IntN(8) == 0 {
			must(t, w.Close())
			w = log.Writer()
			continue
		}
		must(t, item.Finish(w))
		model = append(model, item)
		view := log.View()
		pos := view.Start + protocol.LSN(rng.Uint64N(uint64(view.End-view.Start)+1))
		switch rng.IntN(8) {
		case 0:
			trimmedTo = max(trimmedTo, pos)
			must(t, log.Trim(pos))
		case 1:
			spooltest.CheckFeed(t, log, pos, model)
		case 5:
			must(t, log.Shed(0))
		case 2, 3, 4:
			must(t, w.Commit())
		}
	}
	must(t, w.Close())
	spooltest.CheckFeed(t, log, log.View().Start, model)
	return model, trimmedTo
}

func TestOnlyDeletedFeedsAreRemovedAtStart(t *testing.T) {
	mem := vfs.NewMem()
	s := openMem(t, mem)
	must(t, errors.Join(spooltest.CreateFeed(t, s).Close(), s.Catalog().DeleteFeed(1)))
	must(t, errors.Join(mem.MkdirAll("feeds/2", 0o700), s.Close()))
	s = openMem(t, mem)
	defer func() { must(t, s.Close()) }()
	names, err := mem.List(store.FeedsDir)
	next, nextErr := s.Catalog().NextFeedID()
	if !slices.Equal(names, []string{"2"}) || next != 2 {
		t.Errorf("logs %v, next number %d, errors %v, %v", names, next, err, nextErr)
	}
}
