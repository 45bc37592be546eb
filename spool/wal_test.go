package spool

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// seeds returns how many of a random test's runs to make. The race detector slows them tenfold.
func seeds(n uint64) uint64 {
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return n / 4
	}
	return n
}

const (
	segment  = 1 << 20
	logStart = protocol.LSN(0xFFE00000) // Two segments before the upper half of the LSN changes.
)

var firstTimeline = protocol.History{{ID: 1}}

func source(history protocol.History) Source {
	return Source{SystemID: 42, SegmentSize: segment, History: history}
}

// walBytes makes up WAL in which every 8 bytes depend on their position and timeline.
func walBytes(history protocol.History, pos protocol.LSN, n int) []byte {
	data := make([]byte, 0, n+16)
	for word := pos &^ 7; word < pos+protocol.LSN(n); word += 8 {
		data = binary.LittleEndian.AppendUint64(data, uint64(word>>6)<<8|uint64(history.At(word)))
	}
	return data[pos&7:][:n]
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openMem(t *testing.T, fs vfs.FS) *Spool {
	t.Helper()
	s, err := open(fs, "", Options{Log: zap.NewNop()})
	must(t, err)
	return s
}

func begun(t *testing.T, fs vfs.FS) *WAL {
	t.Helper()
	s := openMem(t, fs)
	t.Cleanup(func() { must(t, s.Close()) })
	must(t, s.WAL().Begin(source(firstTimeline), logStart+100))
	return s.WAL()
}

// appendWAL appends n bytes in messages of the usual size, as if the upstream had
// backlog more.
func appendWAL(w *WALWriter, n, backlog int, now time.Time) error {
	history, end := w.wal.View().History(), w.received+protocol.LSN(n)
	for w.received < end {
		data := walBytes(history, w.received, protocol.CutWAL(w.received, int(end-w.received)))
		if err := w.Append(protocol.XLogData{Start: w.received, ServerEnd: end + protocol.LSN(backlog), Data: data}, now); err != nil {
			return err
		}
	}
	return nil
}

func write(t *testing.T, wal *WAL, n, backlog int, now time.Time) {
	t.Helper()
	w := wal.Writer()
	must(t, errors.Join(appendWAL(w, n, backlog, now), w.Close()))
}

// checkContent reads the whole view, from disk and from memory.
func checkContent(t *testing.T, v *View) {
	t.Helper()
	buf := make([]byte, 3*protocol.MaxWALPayload)
	for pos := v.Start(); pos < v.End(); {
		data, err := v.Read(pos, buf)
		must(t, err)
		for _, got := range [][]byte{data, v.Recent(pos)} {
			if pos+protocol.LSN(len(got)) > v.End() || !bytes.Equal(got, walBytes(v.History(), pos, len(got))) {
				t.Fatalf("wrong %d bytes at %s in [%s, %s)", len(got), pos, v.Start(), v.End())
			}
		}
		pos += protocol.LSN(len(data))
	}
}

// crash is the disk as a power cut left it, with what had been acknowledged before.
type crash struct {
	fs           *vfs.MemFS
	acknowledged *View
}

// crashableFS keeps clones out of Link and ReuseForWrite. MemFS takes a read lock twice
// in those, and deadlocks if a clone asks for the write lock in between.
type crashableFS struct {
	*vfs.MemFS
	mu sync.Mutex
}

func (fs *crashableFS) ReuseForWrite(oldname, newname string, category vfs.DiskWriteCategory) (vfs.File, error) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return fs.MemFS.ReuseForWrite(oldname, newname, category)
}

func (fs *crashableFS) Link(oldname, newname string) error {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return fs.MemFS.Link(oldname, newname)
}

func (fs *crashableFS) clone(config vfs.CrashCloneCfg) *vfs.MemFS {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return fs.CrashClone(config)
}

// TestCrashLeavesGapFreePrefix cuts the power just before random file operations,
// during a random mix of batches, tables, trims and forks.
func TestCrashLeavesGapFreePrefix(t *testing.T) {
	var total int
	for seed := range seeds(40) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			crashes, trimmedTo := runWithCrashes(t, seed)
			for _, c := range crashes {
				checkRecovery(t, c, trimmedTo)
			}
			total += len(crashes)
		})
	}
	if total < 5*int(seeds(40)) {
		t.Errorf("only %d crashes were simulated", total)
	}
}

func runWithCrashes(t *testing.T, seed uint64) (crashes []crash, trimmedTo protocol.LSN) {
	var (
		mem     = &crashableFS{MemFS: vfs.NewCrashableMem()}
		current atomic.Pointer[WAL]
		ops     atomic.Uint64
		taken   = make(chan crash, 40)
	)
	wal := begun(t, errorfs.Wrap(mem, errorfs.InjectorFunc(func(op errorfs.Op) error {
		wal, rng := current.Load(), rand.New(rand.NewPCG(seed, ops.Add(1)))
		rarity := 8
		if op.Kind == errorfs.OpFileWrite {
			rarity = 64
		}
		if wal != nil && op.Kind.ReadOrWrite() == errorfs.OpIsWrite && rng.IntN(rarity) == 0 {
			view := wal.View()
			clone := mem.clone(vfs.CrashCloneCfg{UnsyncedDataPercent: 50 * rng.IntN(3), RNG: rng})
			select {
			case taken <- crash{fs: clone, acknowledged: view}:
			default:
			}
		}
		return nil
	})))
	current.Store(wal)

	rng := rand.New(rand.NewPCG(seed, 0))
	w, now := wal.Writer(), time.Now()
	for range 50 {
		now = now.Add(time.Duration(rng.IntN(600)) * time.Millisecond)
		view := wal.View()
		switch op := rng.IntN(10); {
		case op < 3:
			must(t, appendWAL(w, 1+rng.IntN(9000), 0, now))
			must(t, w.Idle())
		case op < 5:
			must(t, appendWAL(w, 1+rng.IntN(200_000), 0, now))
		case op < 8:
			must(t, appendWAL(w, 1+rng.IntN(400_000), minBacklog, now))
		case op < 9:
			trimmedTo = max(trimmedTo, view.End())
			must(t, wal.Trim(view.End()))
		default:
			must(t, w.Close())
			fork := (wal.View().End() - protocol.LSN(rng.IntN(300_000))) &^ 7
			next := protocol.Timeline{ID: view.History().Tip() + 1, Begin: fork}
			must(t, wal.Follow(source(append(view.History()[:len(view.History()):len(view.History())], next))))
			w = wal.Writer()
		}
	}
	must(t, w.Close())
	current.Store(nil)
	checkContent(t, wal.View())
	for len(taken) > 0 {
		crashes = append(crashes, <-taken)
	}
	return crashes, max(trimmedTo, logStart)
}

func checkRecovery(t *testing.T, c crash, trimmedTo protocol.LSN) {
	s := openMem(t, c.fs)
	defer func() { must(t, s.Close()) }()
	v := s.WAL().View()
	if _, err := c.fs.Stat(damagedDir); err == nil || len(s.alarm) > 0 {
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
	write(t, s.WAL(), 1000, 0, time.Now())
	checkContent(t, s.WAL().View())
}

func TestNothingIsVisibleBeforeItIsDurable(t *testing.T) {
	for name, backlog := range map[string]int{"batch": 0, "table": minBacklog} {
		t.Run(name, func(t *testing.T) {
			wal := begun(t, vfs.NewMem())
			before, w := wal.View(), wal.Writer()
			must(t, appendWAL(w, 5000, backlog, time.Now()))
			if v := wal.View(); v.End() != logStart || v.Recent(logStart) != nil {
				t.Errorf("uncommitted WAL is visible up to %s", v.End())
			}
			must(t, w.Close())
			<-before.Changed()
			if got := wal.View().End(); got != logStart+5000 {
				t.Errorf("end = %s after the commit", got)
			}
		})
	}
}

func TestBacklogIsIngestedCompressedAndNeverCompacted(t *testing.T) {
	wal := begun(t, vfs.NewMem())
	write(t, wal, 2*maxTableSize, 0, time.Now())
	write(t, wal, 3*segment, 0, time.Now())
	must(t, wal.db.Flush())
	m := wal.db.Metrics()
	if m.Ingest.Count != 2 || m.Compact.Count != 0 || m.WAL.BytesIn > 4*segment || m.Table.Local.LiveSize > maxTableSize {
		t.Errorf("%d ingests, %d compactions, %d bytes through Pebble's log, %d bytes of tables",
			m.Ingest.Count, m.Compact.Count, m.WAL.BytesIn, m.Table.Local.LiveSize)
	}
	if v := wal.View(); v.Recent(v.End()-1) == nil || v.Recent(v.Start()) != nil {
		t.Error("memory should hold the newest WAL and not the oldest")
	}
	checkContent(t, wal.View())
}

func TestTailIsBounded(t *testing.T) {
	var tl tail
	const start, n = logStart + 24, 3 * tailBlocks * tailBlockSize
	for pos := start; pos < start+n; pos += 100_000 {
		tl.append(pos, walBytes(firstTimeline, pos, 100_000))
	}
	if len(tl.blocks) != tailBlocks || tl.read(tl.start-1, tl.end) != nil {
		t.Fatalf("%d blocks from %s", len(tl.blocks), tl.start)
	}
	if got := tl.read(tl.start+5, tl.end); !bytes.Equal(got, walBytes(firstTimeline, tl.start+5, tailBlockSize-5)) {
		t.Error("wrong bytes in the oldest block")
	}
}

func TestTrimFreesWholeSegmentsAndKeepsTheLast(t *testing.T) {
	wal := begun(t, vfs.NewMem())
	early := time.UnixMicro(1_800_000_000_000_000)
	for i := range 4 {
		write(t, wal, segment, minBacklog, early.Add(time.Duration(i)*time.Hour))
	}
	old, sizeBefore := wal.View(), wal.db.Metrics().Table.Local.LiveSize
	if at, err := old.ReceivedAt(logStart + 2*segment - 1); err != nil || !at.Equal(early.Add(time.Hour)) {
		t.Errorf("second segment received at %v, %v", at, err)
	}
	for _, step := range [][2]protocol.LSN{{logStart + segment + 5, logStart + segment}, {protocol.MaxLSN, logStart + 3*segment}} {
		must(t, wal.Trim(step[0]))
		if got := wal.View().Start(); got != step[1] {
			t.Errorf("start = %s after a trim to %s, want %s", got, step[0], step[1])
		}
	}
	if size := wal.db.Metrics().Table.Local.LiveSize; size > sizeBefore/3 {
		t.Errorf("%d of %d bytes are left", size, sizeBefore)
	}
	if _, err := old.Read(logStart, make([]byte, protocol.MaxWALPayload)); !errors.Is(err, ErrMissing) {
		t.Errorf("reading trimmed WAL through an old view: %v", err)
	}
	checkContent(t, wal.View())
}

func TestFollow(t *testing.T) {
	const end = logStart + 3*segment
	second := protocol.History{{ID: 1}, {ID: 2, Begin: end - 800}}
	for name, c := range map[string]struct {
		history    protocol.History
		start, end protocol.LSN // Zero if the history must be refused.
	}{
		"child, forking past the end": {append(second[:2:2], protocol.Timeline{ID: 3, Begin: end + 64}), logStart + segment, end},
		"sibling":                     {protocol.History{{ID: 1}, {ID: 3, Begin: end - 80}}, logStart + segment, end - 800},
		"fork before the start":       {protocol.History{{ID: 1}, {ID: 3, Begin: logStart + 80}}, logStart, logStart},
		"same timeline":               {history: second},
		"older timeline":              {history: firstTimeline},
		"nothing in common":           {history: protocol.History{{ID: 5}}},
	} {
		t.Run(name, func(t *testing.T) {
			wal := begun(t, vfs.NewMem())
			write(t, wal, 3*segment, 0, time.Now())
			must(t, errors.Join(wal.Trim(logStart+segment), wal.Follow(source(second))))
			write(t, wal, 800, 0, time.Now())

			err := wal.Follow(source(c.history))
			if v := wal.View(); (err != nil) != (c.end == 0) || err == nil && (v.Start() != c.start || v.End() != c.end) {
				t.Fatalf("log is [%s, %s), error %v", v.Start(), v.End(), err)
			}
			write(t, wal, 9000, 0, time.Now())
			checkContent(t, wal.View())
		})
	}
}

func TestWriterRefusesAGap(t *testing.T) {
	wal := begun(t, vfs.NewMem())
	w := wal.Writer()
	err := w.Append(protocol.XLogData{Start: logStart + 8, Data: []byte("x")}, time.Now())
	if err == nil || w.Close() == nil || wal.View().End() != logStart {
		t.Errorf("error %v, end %s", err, wal.View().End())
	}
}

// A table that fails must take everything after it along, or the log would have a gap.
func TestFailedTableLeavesNoGap(t *testing.T) {
	for _, kind := range []errorfs.OpKind{errorfs.OpCreate, errorfs.OpFileWrite} {
		wal := begun(t, errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
			if op.Kind == kind && strings.HasSuffix(op.Path, incomingDir+"/wal-2.sst") {
				return errorfs.ErrInjected
			}
			return nil
		})))
		w, now := wal.Writer(), time.Now()
		var err error
		for i := 0; i < 8 && err == nil; i++ {
			err = appendWAL(w, 1000, minBacklog, now.Add(time.Duration(i)*2*maxTableAge))
		}
		if closeErr := w.Close(); !errors.Is(closeErr, errorfs.ErrInjected) {
			t.Fatalf("operation %v: Append gave %v and Close %v", kind, err, closeErr)
		}
		if got := wal.View().End(); got != logStart+2000 {
			t.Errorf("operation %v: end = %s, want the end of the first table", kind, got)
		}
		write(t, wal, 9000, minBacklog, now)
		checkContent(t, wal.View())
	}
}
