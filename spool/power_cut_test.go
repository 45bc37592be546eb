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

	"github.com/walrelay/walrelay/protocol"
)

// powerCuts returns what a power cut would leave before one in so many of run's writes, and after the last.
func powerCuts(from *vfs.MemFS, oneIn int, run func(vfs.FS)) (cuts []*vfs.MemFS) {
	var mu sync.Mutex
	mem, rng := &crashableFS{MemFS: from}, rand.New(rand.NewPCG(1, 2))
	run(errorfs.Wrap(mem, errorfs.InjectorFunc(func(op errorfs.Op) error {
		mu.Lock()
		defer mu.Unlock()
		// Filling a log with zeros takes a thousand writes at an offset.
		if op.Kind.ReadOrWrite() == errorfs.OpIsWrite && op.Kind != errorfs.OpFileWriteAt && rng.IntN(oneIn) == 0 {
			cuts = append(cuts, mem.clone(vfs.CrashCloneCfg{UnsyncedDataPercent: 50 * rng.IntN(3), RNG: rng}))
		}
		return nil
	})))
	return append(cuts, mem.clone(vfs.CrashCloneCfg{}))
}

func TestAPowerCutDuringTheFirstStart(t *testing.T) {
	for _, fs := range powerCuts(vfs.NewCrashableMem(), 3, func(fs vfs.FS) { must(t, openMem(t, fs).Close()) }) {
		must(t, openMem(t, fs).Close())
	}
	// The second attempt may have mended a file before it was cut short too.
	mem := vfs.NewMem()
	must(t, mem.MkdirAll(damagedDir, 0o700))
	must(t, openMem(t, mem).Close())
}

func TestAPowerCutDuringALaterStart(t *testing.T) {
	mem := &crashableFS{MemFS: vfs.NewCrashableMem()}
	s := openMem(t, mem)
	log, items := createFeed(t, s), []modelItem{{end: 200, sizes: []int{9}}}
	must(t, s.WAL().Begin(source(firstTimeline), logStart))
	write(t, s.WAL(), 1000, 0, time.Now())
	addItems(t, log, items)
	w := halfWrite(t, log)
	crashed := mem.clone(vfs.CrashCloneCfg{})
	must(t, errors.Join(w.Close(), log.Close(), s.Close()))

	start := func(fs vfs.FS) {
		s := openMem(t, fs)
		log, err := s.OpenFeedLog(testFeed)
		must(t, err)
		if s.WAL().View().End() != logStart+1000 || log.View().End != 200 || len(s.alarm) > 0 {
			t.Errorf("the logs end at %s and %s, with %d alarms", s.WAL().View().End(), log.View().End, len(s.alarm))
		}
		checkFeed(t, log, testFeed.Begin, items)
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
	log, items := createFeed(t, s), []modelItem{{end: 200, sizes: []int{9}}}
	addItems(t, log, items)
	must(t, errors.Join(log.Close(), s.Close()))

	// This stands for a crash after the first of its files has gone.
	s = openMem(t, halfRemovingFS{mem})
	must(t, errors.Join(s.RemoveFeedLog(testFeed.ID), s.Close()))
	s = openMem(t, mem.CrashClone(vfs.CrashCloneCfg{}))
	log, err := s.CreateFeedLog(testFeed)
	must(t, err)
	checkFeed(t, log, testFeed.Begin, items)
	must(t, errors.Join(log.Close(), s.Close()))
}

// halfRemovingFS removes no more of a directory than its MANIFESTs.
type halfRemovingFS struct{ vfs.FS }

func (fs halfRemovingFS) RemoveAll(dir string) error {
	names, _ := fs.List(dir)
	for _, name := range names {
		if isManifest(strings.TrimPrefix(name, twinPrefix)) {
			if err := errors.Join(fs.Remove(fs.PathJoin(dir, name)), syncDir(fs, dir)); err != nil {
				return err
			}
		}
	}
	return nil
}

// halfWrite makes the first parts of an item durable.
func halfWrite(t *testing.T, log *FeedLog) *FeedWriter {
	t.Helper()
	w := log.Writer()
	must(t, errors.Join(modelItem{end: w.End() + 10, sizes: []int{blockSize, blockSize, 1}, version: 1}.addTo(w), w.Commit()))
	return w
}

func TestADiscardedItemLeavesTheLogInItsPlace(t *testing.T) {
	mem := &crashableFS{MemFS: vfs.NewCrashableMem()}
	s := openMem(t, mem)
	log := createFeed(t, s)
	addItems(t, log, []modelItem{{end: 200}, {end: 300}})
	must(t, errors.Join(log.Trim(200), log.Cut(200)))
	w := halfWrite(t, log)
	crashed := mem.clone(vfs.CrashCloneCfg{})
	must(t, errors.Join(w.Close(), log.Close(), s.Close()))

	for _, fs := range []vfs.FS{mem, crashed, crashed} {
		s := openMem(t, fs)
		log, err := s.OpenFeedLog(testFeed)
		must(t, err)
		if view := log.View(); view.Start != 200 || view.End != 200 {
			t.Errorf("the log is [%s, %s)", view.Start, view.End)
		}
		must(t, errors.Join(log.Close(), s.Close()))
	}
}

// Where damage keeps a half-written item from being discarded, the log's end lies just past its beginning.
func TestAHalfWrittenItemIsNotBegun(t *testing.T) {
	s := openMem(t, vfs.NewMem())
	log := createFeed(t, s)
	w := halfWrite(t, log)
	defer func() { must(t, errors.Join(w.Close(), log.Close(), s.Close())) }()
	log.endUnknown.Store(true)
	log.publish(func(v *FeedView) { v.End++ })

	reader, err := log.Reader(testFeed.Begin)
	must(t, err)
	if _, found, err := reader.Peek(log.View()); found || protocol.CodeOf(err) != protocol.DataCorrupted {
		t.Errorf("found %t, %v", found, err)
	}
	must(t, s.Inspect(t.Context()))
	if found := s.Damage(); len(found) != 1 || found[0].From != testFeed.Begin {
		t.Errorf("the damage is %+v", found)
	}
}
