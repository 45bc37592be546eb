package control

import (
	"bytes"
	"errors"
	"io"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/receiver"
	"github.com/walrelay/walrelay/spool"
)

const segmentSize = 1 << 20

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newArchive has a whole segment and 100 bytes of the next, all ones. grow adds more.
func newArchive(t *testing.T) (a archive, grow func(n int)) {
	store, err := spool.Open(t.TempDir(), spool.Options{Log: zap.NewNop()})
	must(t, err)
	t.Cleanup(func() { must(t, store.Close()) })
	wal := store.WAL()
	must(t, wal.Begin(spool.Source{SystemID: 1, SegmentSize: segmentSize, History: protocol.History{{ID: 1}}}, segmentSize))
	grow = func(n int) {
		writer := wal.Writer()
		must(t, errors.Join(writer.Append(protocol.XLogData{Start: wal.View().End(), Data: bytes.Repeat([]byte{1}, n)}, time.Now()), writer.Close()))
	}
	grow(segmentSize + 100)
	return archive{wal: wal, physical: true, upstream: func() receiver.Status { return receiver.Status{} }, log: zap.NewNop()}, grow
}

var whole, last = admin.WALRequest{File: "000000010000000000000001"}, admin.WALRequest{File: "000000010000000000000002"}

func TestFetchWaitsOnlyForWALThatIsOnItsWay(t *testing.T) {
	for state, want := range map[receiver.State]int{receiver.Streaming: 300, receiver.Connecting: 200} {
		a, grow := newArchive(t)
		a.upstream = func() receiver.Status {
			if a.wal.View().End() < 2*segmentSize+300 && (state == receiver.Streaming || a.wal.View().End() == 2*segmentSize+100) {
				grow(100)
			}
			return receiver.Status{State: state, UpstreamEnd: 2*segmentSize + 300}
		}
		file, err := a.open(t.Context(), last)
		must(t, err)
		var got bytes.Buffer
		_, err = file.WriteTo(&got)
		must(t, err)
		if !bytes.Equal(got.Bytes(), append(bytes.Repeat([]byte{1}, want), make([]byte, segmentSize-want)...)) {
			t.Errorf("%s: %d of %d bytes are WAL, want %d", state, bytes.Count(got.Bytes(), []byte{1}), got.Len(), want)
		}
	}
}

func TestEndOfAnIncompleteCopyIsNotTheEndOfWAL(t *testing.T) {
	a, _ := newArchive(t)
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
	a, grow := newArchive(t)
	for range 40 { // It must have left the tail in memory.
		grow(segmentSize)
	}
	file, err := a.open(t.Context(), whole)
	must(t, err)
	must(t, a.wal.Trim(3*segmentSize))
	if _, err := file.WriteTo(io.Discard); protocol.CodeOf(err) != protocol.ObjectNotInPrerequisiteState {
		t.Errorf("got %v", err)
	}
}
