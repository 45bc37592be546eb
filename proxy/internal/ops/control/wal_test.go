package control

import (
	"bytes"
	"context"
	"errors"
	"io"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/wal"
)

const segmentSize = 1 << 20

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newWALFiles returns files with a whole segment and 100 bytes of the next, all ones. grow appends n more
// bytes.
func newWALFiles(t *testing.T) (a walFiles, grow func(n int)) {
	store, err := spool.Open(t.TempDir(), spool.Options{Log: zap.NewNop()})
	must(t, err)
	t.Cleanup(func() { must(t, store.Close()) })
	walLog := store.WAL()
	source := wal.Source{SystemID: 1, SegmentSize: segmentSize, History: protocol.History{{ID: 1}}}
	must(t, walLog.Begin(source, segmentSize))
	grow = func(n int) {
		writer := walLog.Writer()
		data := protocol.XLogData{Start: walLog.View().End(), Data: bytes.Repeat([]byte{1}, n)}
		must(t, errors.Join(writer.Append(data, time.Now()), writer.Close()))
	}
	grow(segmentSize + 100)
	return walFiles{
		wal: walLog, physical: true, log: zap.NewNop(),
		upstream: func() cluster.Status { return cluster.Status{} },
		ask:      func(context.Context, *wal.View) (walEnd, error) { return walEnd{}, nil },
	}, grow
}

func spooled(a walFiles) *wal.Log {
	log, _ := a.wal.(*wal.Log)
	return log
}

var whole, last = admin.WALRequest{File: "000000010000000000000001"}, admin.WALRequest{File: "000000010000000000000002"}

func TestFetchWaitsForWALThatIsOnItsWay(t *testing.T) {
	const goal = 2*segmentSize + 300
	knownEnds := map[feedback.StreamState]protocol.LSN{feedback.StreamRunning: goal, feedback.StreamConnecting: 0}
	for state, known := range knownEnds {
		a, grow := newWALFiles(t)
		a.upstream = func() cluster.Status {
			if a.wal.View().End() < goal {
				grow(50)
			}
			return cluster.Status{State: state, UpstreamEnd: known}
		}
		if known == 0 {
			a.ask = func(context.Context, *wal.View) (walEnd, error) { return walEnd{timeline: 1, lsn: goal}, nil }
		}
		file, err := a.open(t.Context(), last)
		must(t, err)
		var got bytes.Buffer
		_, err = file.WriteTo(&got)
		must(t, err)
		if !bytes.Equal(got.Bytes(), append(bytes.Repeat([]byte{1}, 300), make([]byte, segmentSize-300)...)) {
			t.Errorf("%s: %d of %d bytes are WAL, want 300", state, bytes.Count(got.Bytes(), []byte{1}), got.Len())
		}
	}
}

func TestWALThatADeadUpstreamNeverSentIsAGap(t *testing.T) {
	a, _ := newWALFiles(t)
	a.upstream = func() cluster.Status {
		return cluster.Status{State: feedback.StreamConnecting, UpstreamEnd: 2*segmentSize + 300}
	}
	if _, err := a.open(t.Context(), last); protocol.CodeOf(err) != protocol.ObjectNotInPrerequisiteState {
		t.Errorf("got %v", err)
	}
	_, err := a.open(t.Context(), admin.WALRequest{File: last.File, AllowIncomplete: true})
	must(t, err)
}

func TestOldTimelineIsNoEndIfTheLatestCannotBeFound(t *testing.T) {
	for missing, want := range map[protocol.TimelineID]protocol.SQLState{0: "", 2: protocol.ObjectNotInPrerequisiteState} {
		a, _ := newWALFiles(t)
		files := map[protocol.TimelineID][]byte{2: []byte("1\t0/100000"), 3: []byte("1\t0/200032")}
		delete(files, missing)
		history := protocol.History{{ID: 1}, {ID: 3, Begin: 2*segmentSize + 50}}
		source := wal.Source{SystemID: 1, SegmentSize: segmentSize, History: history, HistoryFiles: files}
		must(t, spooled(a).Follow(source))
		if _, err := a.open(t.Context(), last); protocol.CodeOf(err) != want {
			t.Errorf("without history file %d: got %v", missing, err)
		}
	}
}

func TestEndOfAnIncompleteCopyIsNotTheEndOfWAL(t *testing.T) {
	a, _ := newWALFiles(t)
	a.behind = errors.New("behind")
	for request, want := range map[admin.WALRequest]error{
		whole: nil, last: a.behind, {File: "000000010000000000000003"}: a.behind, {File: last.File, Whole: true}: errNoFile,
	} {
		if _, err := a.open(t.Context(), request); !errors.Is(err, want) {
			t.Errorf("%+v: got %v, want %v", request, err, want)
		}
	}
}

func TestSegmentTrimmedInMidFetchIsAFailure(t *testing.T) {
	a, grow := newWALFiles(t)
	for range 40 { // This pushes the first segment out of the tail that the spool keeps in memory.
		grow(segmentSize)
	}
	file, err := a.open(t.Context(), whole)
	must(t, err)
	must(t, spooled(a).Trim(3*segmentSize))
	if _, err := file.WriteTo(io.Discard); protocol.CodeOf(err) != protocol.ObjectNotInPrerequisiteState {
		t.Errorf("got %v", err)
	}
}
