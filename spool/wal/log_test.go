package wal_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/internal/store"
	"github.com/walrelay/walrelay/spool/wal"
)

const logStart, segment = spooltest.WALStart, spooltest.SegmentSize

func TestNothingIsVisibleBeforeItIsDurable(t *testing.T) {
	for name, backlog := range map[string]int{"batch": 0, "table": spooltest.MinBacklog} {
		t.Run(name, func(t *testing.T) {
			walLog := begun(t, vfs.NewMem())
			before, w := walLog.View(), spooltest.NewWALWriter(walLog)
			must(t, w.Receive(5000, backlog, time.Now()))
			if v := walLog.View(); v.End() != logStart || v.Recent(logStart) != nil {
				t.Errorf("uncommitted WAL is visible up to %s", v.End())
			}
			must(t, w.Close())
			<-before.Changed()
			if got := walLog.View().End(); got != logStart+5000 {
				t.Errorf("end = %s after the commit", got)
			}
		})
	}
}

func TestBacklogIsIngestedCompressedAndNeverCompacted(t *testing.T) {
	walLog := begun(t, vfs.NewMem())
	spooltest.WriteWAL(t, walLog, 2*wal.MaxTableSize, 0, time.Now())
	spooltest.WriteWAL(t, walLog, 3*segment, 0, time.Now())
	must(t, walLog.Checker().DB.Flush())
	m := walLog.Checker().DB.Metrics()
	if m.Ingest.Count != 2 || m.Compact.Count != 0 ||
		m.WAL.BytesIn > 4*segment || m.Table.Local.LiveSize > wal.MaxTableSize {
		t.Errorf("%d ingests, %d compactions, %d bytes through Pebble's log, %d bytes of tables",
			m.Ingest.Count, m.Compact.Count, m.WAL.BytesIn, m.Table.Local.LiveSize)
	}
	if v := walLog.View(); v.Recent(v.End()-1) == nil || v.Recent(v.Start()) != nil {
		t.Error("memory should hold the newest WAL and not the oldest")
	}
	spooltest.CheckWAL(t, walLog.View())
}

func TestTrimFreesWholeSegmentsAndKeepsTheLast(t *testing.T) {
	walLog := begun(t, vfs.NewMem())
	early := time.UnixMicro(1_800_000_000_000_000)
	for i := range 4 {
		spooltest.WriteWAL(t, walLog, segment, spooltest.MinBacklog, early.Add(time.Duration(i)*time.Hour))
	}
	old, sizeBefore := walLog.View(), walLog.Checker().DB.Metrics().Table.Local.LiveSize
	if at, err := old.ReceivedAt(logStart + 2*segment - 1); err != nil || !at.Equal(early.Add(time.Hour)) {
		t.Errorf("second segment received at %v, %v", at, err)
	}
	for _, step := range [][2]protocol.LSN{
		{logStart + segment + 5, logStart + segment},
		{protocol.MaxLSN, logStart + 3*segment},
	} {
		must(t, walLog.Trim(step[0]))
		if got := walLog.View().Start(); got != step[1] {
			t.Errorf("start = %s after a trim to %s, want %s", got, step[0], step[1])
		}
	}
	if size := walLog.Checker().DB.Metrics().Table.Local.LiveSize; size > sizeBefore/3 {
		t.Errorf("%d of %d bytes are left", size, sizeBefore)
	}
	if _, err := old.Read(logStart, make([]byte, protocol.MaxWALPayload)); !errors.Is(err, damage.ErrMissing) {
		t.Errorf("reading trimmed WAL through an old view: %v", err)
	}
	spooltest.CheckWAL(t, walLog.View())
}

func TestFollow(t *testing.T) {
	const end = logStart + 3*segment
	second := protocol.History{{ID: 1}, {ID: 2, Begin: end - 800}}
	for name, c := range map[string]struct {
		history    protocol.History
		start, end protocol.LSN // Zero if the history must be refused.
	}{
		"child, forking past the end": {
			append(second[:2:2], protocol.Timeline{ID: 3, Begin: end + 64}), logStart + segment, end,
		},
		"sibling": {
			protocol.History{{ID: 1}, {ID: 3, Begin: end - 80}}, logStart + segment, end - 800,
		},
		"fork before the start": {protocol.History{{ID: 1}, {ID: 3, Begin: logStart + 80}}, logStart, logStart},
		"same timeline":         {history: second},
		"older timeline":        {history: spooltest.FirstTimeline},
		"nothing in common":     {history: protocol.History{{ID: 5}}},
	} {
		t.Run(name, func(t *testing.T) {
			walLog := begun(t, vfs.NewMem())
			spooltest.WriteWAL(t, walLog, 3*segment, 0, time.Now())
			must(t, errors.Join(walLog.Trim(logStart+segment), walLog.Follow(spooltest.WALSource(second))))
			spooltest.WriteWAL(t, walLog, 800, 0, time.Now())

			err := walLog.Follow(spooltest.WALSource(c.history))
			if v := walLog.View(); (err != nil) != (c.end == 0) || err == nil && (v.Start() != c.start || v.End() != c.end) {
				t.Fatalf("log is [%s, %s), error %v", v.Start(), v.End(), err)
			}
			spooltest.WriteWAL(t, walLog, 9000, 0, time.Now())
			spooltest.CheckWAL(t, walLog.View())
		})
	}
}

func TestWriterRefusesAGap(t *testing.T) {
	walLog := begun(t, vfs.NewMem())
	w := walLog.Writer()
	err := w.Append(protocol.XLogData{Start: logStart + 8, Data: []byte("x")}, time.Now())
	if err == nil || w.Close() == nil || walLog.View().End() != logStart {
		t.Errorf("error %v, end %s", err, walLog.View().End())
	}
}

// A table that fails must take everything after it along, or the log would have a gap.
func TestFailedTableLeavesNoGap(t *testing.T) {
	for _, kind := range []errorfs.OpKind{errorfs.OpCreate, errorfs.OpFileWrite} {
		walLog := begun(t, errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
			if op.Kind == kind && strings.HasSuffix(op.Path, store.IncomingDir+"/wal-2.sst") {
				return errorfs.ErrInjected
			}
			return nil
		})))
		w, now := spooltest.NewWALWriter(walLog), time.Now()
		var err error
		for i := 0; i < 8 && err == nil; i++ {
			err = w.Receive(1000, spooltest.MinBacklog, now.Add(time.Duration(i)*2*wal.MaxTableAge))
		}
		if closeErr := w.Close(); !errors.Is(closeErr, errorfs.ErrInjected) {
			t.Fatalf("operation %v: Append gave %v and Close %v", kind, err, closeErr)
		}
		if got := walLog.View().End(); got != logStart+2000 {
			t.Errorf("operation %v: end = %s, want the end of the first table", kind, got)
		}
		spooltest.WriteWAL(t, walLog, 9000, spooltest.MinBacklog, now)
		spooltest.CheckWAL(t, walLog.View())
	}
}
