package spool

import (
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/internal/store"
	"github.com/walrelay/walrelay/spool/wal"
)

func begun(t *testing.T, fs vfs.FS) *wal.Log {
	t.Helper()
	s := openMem(t, fs)
	t.Cleanup(func() { must(t, s.Close()) })
	must(t, s.WAL().Begin(spooltest.WALSource(spooltest.FirstTimeline), spooltest.WALStart+100))
	return s.WAL()
}

// crash is the disk as a power cut left it, with what had been acknowledged before.
type crash struct {
	fs           *vfs.MemFS
	acknowledged *wal.View
}

// TestCrashLeavesGapFreePrefix cuts the power just before random file operations,
// during a random mix of batches, tables, trims and forks.
func TestCrashLeavesGapFreePrefix(t *testing.T) {
	var total int
	for seed := range spooltest.Seeds(40) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			crashes, trimmedTo := runWithCrashes(t, seed)
			for _, c := range crashes {
				checkRecovery(t, c, trimmedTo)
			}
			total += len(crashes)
		})
	}
	if total < 5*int(spooltest.Seeds(40)) {
		t.Errorf("only %d crashes were simulated", total)
	}
}

func runWithCrashes(t *testing.T, seed uint64) (crashes []crash, trimmedTo protocol.LSN) {
	var (
		mem     = &spooltest.CrashableFS{MemFS: vfs.NewCrashableMem()}
		current atomic.Pointer[wal.Log]
		ops     atomic.Uint64
		taken   = make(chan crash, 40)
	)
	walLog := begun(t, errorfs.Wrap(mem, errorfs.InjectorFunc(func(op errorfs.Op) error {
		walLog, rng := current.Load(), rand.New(rand.NewPCG(seed, ops.Add(1)))
		rarity := 8
		if op.Kind == errorfs.OpFileWrite {
			rarity = 64
		}
		if walLog != nil && op.Kind.ReadOrWrite() == errorfs.OpIsWrite && rng.IntN(rarity) == 0 {
			view := walLog.View()
			clone := mem.Clone(vfs.CrashCloneCfg{UnsyncedDataPercent: 50 * rng.IntN(3), RNG: rng})
			select {
			case taken <- crash{fs: clone, acknowledged: view}:
			default:
			}
		}
		return nil
	})))
	current.Store(walLog)

	rng := rand.New(rand.NewPCG(seed, 0))
	w, now := spooltest.NewWALWriter(walLog), time.Now()
	for range 50 {
		now = now.Add(time.Duration(rng.IntN(600)) * time.Millisecond)
		view := walLog.View()
		switch op := rng.IntN(10); {
		case op < 3:
			must(t, w.Receive(1+rng.IntN(9000), 0, now))
			must(t, w.Idle())
		case op < 5:
			must(t, w.Receive(1+rng.IntN(200_000), 0, now))
		case op < 8:
			must(t, w.Receive(1+rng.IntN(400_000), spooltest.MinBacklog, now))
		case op < 9:
			trimmedTo = max(trimmedTo, view.End())
			must(t, walLog.Trim(view.End()))
		default:
			must(t, w.Close())
			fork := (walLog.View().End() - protocol.LSN(rng.IntN(300_000))) &^ 7
			next := protocol.Timeline{ID: view.History().Tip() + 1, Begin: fork}
			must(t, walLog.Follow(spooltest.WALSource(append(view.History()[:len(view.History()):len(view.History())], next))))
			w = spooltest.NewWALWriter(walLog)
		}
	}
	must(t, w.Close())
	current.Store(nil)
	spooltest.CheckWAL(t, walLog.View())
	for len(taken) > 0 {
		crashes = append(crashes, <-taken)
	}
	return crashes, max(trimmedTo, spooltest.WALStart)
}

func checkRecovery(t *testing.T, c crash, trimmedTo protocol.LSN) {
	s := openMem(t, c.fs)
	defer func() { must(t, s.Close()) }()
	v := s.WAL().View()
	if _, err := c.fs.Stat(store.DamagedDir); err == nil || len(s.alarm) > 0 {
		t.Error("a power cut was taken for damage")
	}
	if v.History().Tip() < c.acknowledged.History().Tip() {
		t.Fatalf("back on timeline %d from %d", v.History().Tip(), c.acknowledged.History().Tip())
	}
	// A fork that was being recorded may have cut the log.
	want := c.acknowledged.End()
	if fork := v.History().Fork(c.acknowledged.History()); fork < want {
		want = v.SegmentSize().Floor(fork)
	}
	if v.End() < want || v.Start() > trimmedTo {
		t.Fatalf("recovered [%s, %s), but %s was acknowledged and trims reached %s", v.Start(), v.End(), want, trimmedTo)
	}
	spooltest.WriteWAL(t, s.WAL(), 1000, 0, time.Now())
	spooltest.CheckWAL(t, s.WAL().View())
}
