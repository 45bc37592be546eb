package spool

import (
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// powerCuts returns what a power cut would leave before one in so many of run's writes, and after the last.
func powerCuts(from *vfs.MemFS, oneIn int, run func(vfs.FS)) (cuts []*vfs.MemFS) {
	var mu sync.Mutex
	mem, rng := &spooltest.CrashableFS{MemFS: from}, rand.New(rand.NewPCG(1, 2))
	run(errorfs.Wrap(mem, errorfs.InjectorFunc(func(op errorfs.Op) error {
		mu.Lock()
		defer mu.Unlock()
		// Filling a log with zeros takes a thousand writes at an offset.
		if op.Kind.ReadOrWrite() == errorfs.OpIsWrite && op.Kind != errorfs.OpFileWriteAt && rng.IntN(oneIn) == 0 {
			cuts = append(cuts, mem.Clone(vfs.CrashCloneCfg{UnsyncedDataPercent: 50 * rng.IntN(3), RNG: rng}))
		}
		return nil
	})))
	return append(cuts, mem.Clone(vfs.CrashCloneCfg{}))
}

func TestAPowerCutDuringTheFirstStart(t *testing.T) {
	for _, fs := range powerCuts(vfs.NewCrashableMem(), 3, func(fs vfs.FS) { must(t, openMem(t, fs).Close()) }) {
		must(t, openMem(t, fs).Close())
	}
	// The second attempt may have repaired a file before it was cut short too.
	mem := vfs.NewMem()
	must(t, mem.MkdirAll(store.DamagedDir, 0o700))
	must(t, openMem(t, mem).Close())
}

func TestAPowerCutDuringALaterStart(t *testing.T) {
	mem := &spooltest.CrashableFS{MemFS: vfs.NewCrashableMem()}
	s := openMem(t, mem)
	log, items := spooltest.CreateFeed(t, s), []spooltest.Item{{End: 200, Sizes: []int{9}}}
	must(t, s.WAL().Begin(spooltest.WALSource(spooltest.FirstTimeline), spooltest.WALStart))
	spooltest.WriteWAL(t, s.WAL(), 1000, 0, time.Now())
	spooltest.AddItems(t, log, items)
	w := spooltest.HalfWrite(t, log)
	crashed := mem.Clone(vfs.CrashCloneCfg{})
	must(t, errors.Join(w.Close(), log.Close(), s.Close()))

	start := func(fs vfs.FS) {
		s := openMem(t, fs)
		log, err := s.FeedLogs().Open(spooltest.Feed)
		must(t, err)
		if s.WAL().View().End() != spooltest.WALStart+1000 || log.View().End != 200 || len(s.alarm) > 0 {
			t.Errorf("the logs end at %s and %s, with %d alarms", s.WAL().View().End(), log.View().End, len(s.alarm))
		}
		spooltest.CheckFeed(t, log, spooltest.Feed.Begin, items)
		must(t, errors.Join(log.Close(), s.Close()))
	}
	for _, fs := range powerCuts(crashed, 1, start) {
		start(fs)
	}
}

func TestANewDirectorySurvivesAPowerCut(t *testing.T) {
	const dir = "/var/lib/relay"
	mem := vfs.NewCrashableMem()
	must(t, mem.MkdirAll(dir, 0o700))
	s, err := open(mem, dir, Options{Log: zap.NewNop()})
	must(t, err)
	must(t, s.Close())
	if fresh, err := inspectDirectory(mem.CrashClone(vfs.CrashCloneCfg{}), dir); fresh || err != nil {
		t.Errorf("fresh %t, %v", fresh, err)
	}
}

// A mirror removes a log and keeps its record, and opens whatever is there at its next start.
func TestARemovedLogIsWholeOrGone(t *testing.T) {
	mem := vfs.NewCrashableMem()
	s := openMem(t, mem)
	log, items := spooltest.CreateFeed(t, s), []spooltest.Item{{End: 200, Sizes: []int{9}}}
	spooltest.AddItems(t, log, items)
	must(t, errors.Join(log.Close(), s.Close()))

	// This stands for a crash after the first of its files has gone.
	s = openMem(t, halfRemovingFS{mem})
	must(t, errors.Join(s.FeedLogs().Remove(spooltest.Feed.ID), s.Close()))
	s = openMem(t, mem.CrashClone(vfs.CrashCloneCfg{}))
	log, err := s.FeedLogs().Create(spooltest.Feed)
	must(t, err)
	spooltest.CheckFeed(t, log, spooltest.Feed.Begin, items)
	must(t, errors.Join(log.Close(), s.Close()))
}

// halfRemovingFS removes no more of a directory than its MANIFESTs.
type halfRemovingFS struct{ vfs.FS }

func (fs halfRemovingFS) RemoveAll(dir string) error {
	names, _ := fs.List(dir)
	for _, name := range names {
		if strings.HasPrefix(strings.TrimPrefix(name, store.TwinPrefix), manifestPrefix) {
			if err := errors.Join(fs.Remove(fs.PathJoin(dir, name)), store.SyncDir(fs, dir)); err != nil {
				return err
			}
		}
	}
	return nil
}

func TestADiscardedItemLeavesTheLogInItsPlace(t *testing.T) {
	mem := &spooltest.CrashableFS{MemFS: vfs.NewCrashableMem()}
	s := openMem(t, mem)
	log := spooltest.CreateFeed(t, s)
	spooltest.AddItems(t, log, []spooltest.Item{{End: 200}, {End: 300}})
	must(t, errors.Join(log.Trim(200), log.Cut(200)))
	w := spooltest.HalfWrite(t, log)
	crashed := mem.Clone(vfs.CrashCloneCfg{})
	must(t, errors.Join(w.Close(), log.Close(), s.Close()))

	for _, fs := range []vfs.FS{mem, crashed, crashed} {
		s := openMem(t, fs)
		log, err := s.FeedLogs().Open(spooltest.Feed)
		must(t, err)
		if view := log.View(); view.Start != 200 || view.End != 200 {
			t.Errorf("the log is [%s, %s)", view.Start, view.End)
		}
		must(t, errors.Join(log.Close(), s.Close()))
	}
}
