package sender

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/memory"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

const testWorkers = 3

// reporting is the socket of a subscriber that has applied all that it was sent, as soon as that is written.
type reporting struct {
	*sink
	stream *logicalStream
}

func (s reporting) Write(data []byte) (int, error) {
	if s.stream.onStatus(protocol.StandbyStatus{Write: protocol.MaxLSN}) {
		s.stream.wake.Raise()
	}
	return s.sink.Write(data)
}

// sendInGroups is sendAll for a subscriber with parallel workers. Its groups have the smallest size.
func sendInGroups(t *testing.T, source *queue.Source, gate slotGate, copyFree feedback.CopyFree, socket *sink) {
	settings := &config.Config{Slots: []config.SlotRule{{Name: "s", Parallel: testWorkers}}}
	set, err := gates.Open(settings, queuetest.OpenSpool(t).Catalog(), commit.Path{}, zap.NewNop(), nil)
	queuetest.Must(t, err)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	feed := oneFeed{source}
	st := &logicalStream{router: feed, gate: gate, guard: unheld{}, pos: queuetest.Start, items: newItemWriter()}
	st.pool = socket.pool
	if st.pool == nil {
		st.pool = memory.NewPool(feedback.DefaultMemory)
	}
	// So short a timeout also puts a keepalive after each write.
	st.link = newLink(Consumer{
		Conn: wire.New(reporting{socket, st}, 4096, 4096), Progress: untilEnd{feed, stop},
		Timeout: time.Nanosecond, CopyFree: func() feedback.CopyFree { return copyFree },
	})
	st.allowParallel(set.Get(1, "s"))
	// The plain stream has been timed, and was very slow.
	st.dispatcher.planner.Sent(feedback.Batch{Bytes: 1, Compared: true, Began: time.Now().Add(-time.Second)})
	st.dispatcher.planner.Report(0, time.Now())
	if err := st.send(ctx); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
}

// worker is what a subscriber has of a transaction that it has not committed.
type worker struct {
	xid     protocol.XID
	defined map[protocol.RelationID]bool
	changes [][]byte
}

// applier takes a stream as a subscriber does, and fails at whatever would harm one.
type applier struct {
	t *testing.T
	// open has the workers of the uncommitted groups, oldest first. block is the one that is getting a block.
	open  []*worker
	block *worker
	// committed has the changes in the order of their commits, and commits the messages that ended the groups.
	committed [][]byte
	commits   []protocol.StreamControl
	mostOpen  int
}

func (a *applier) read(stream *bytes.Buffer) {
	for in := protocol.NewReader(stream, 4096, protocol.MaxMessageSize); ; {
		m, err := in.Next()
		if err != nil {
			return
		}
		if m.Body[0] == 'k' {
			keepalive, err := protocol.ParseKeepalive(m.Body)
			queuetest.Must(a.t, err)
			a.confirm(keepalive.Sent)
			continue
		}
		data, err := protocol.ParseXLogData(m.Body)
		queuetest.Must(a.t, err)
		a.apply(bytes.Clone(data.Data))
		a.confirm(max(data.Start, data.ServerEnd))
	}
}

func (a *applier) confirm(pos protocol.LSN) {
	if len(a.open) > 0 && pos > queuetest.Position(a.open[0].xid) {
		a.t.Fatalf("%s may be confirmed while the group of %d is open", pos, a.open[0].xid)
	}
}

func (a *applier) apply(message []byte) {
	switch kind := protocol.OutputKind(message[0]); {
	case protocol.IsStreamControl(message):
		m, err := protocol.ParseStreamControl(message)
		queuetest.Must(a.t, err)
		a.control(m)
	case a.block != nil:
		a.applyStreamed(message)
	case len(a.open) > 0:
		a.t.Fatalf("the plain message %c overtakes the group of %d", kind, a.open[0].xid)
	case kind.Op() != "":
		a.committed = append(a.committed, message)
	}
}

func (a *applier) control(m protocol.StreamControl) {
	if (a.block != nil) != (m.Kind == protocol.OutStreamStop) {
		a.t.Fatalf("%c is on the wrong side of a block's end", m.Kind)
	}
	switch m.Kind {
	case protocol.OutStreamStart:
		if m.First {
			a.open = append(a.open, &worker{xid: m.XID, defined: map[protocol.RelationID]bool{}})
		}
		a.block, a.mostOpen = a.open[len(a.open)-1], max(a.mostOpen, len(a.open))
	case protocol.OutStreamStop:
		a.block = nil
	default:
		if m.XID != a.open[0].xid {
			a.t.Fatalf("%d commits before %d", m.XID, a.open[0].xid)
		}
		a.committed, a.commits, a.open = append(a.committed, a.open[0].changes...), append(a.commits, m), a.open[1:]
	}
}

func (a *applier) applyStreamed(message []byte) {
	kind, table, err := protocol.ParseStreamed(message)
	queuetest.Must(a.t, err)
	xid, change := protocol.CutStreamedXID(message)
	switch {
	case xid != a.block.xid:
		a.t.Fatalf("a block of %d has a message of %d", a.block.xid, xid)
	case kind == protocol.OutRelation:
		a.block.defined[table] = true
		return
	case table != 0 && !a.block.defined[table]:
		a.t.Fatalf("the worker of %d lacks the definition of table %d", xid, table)
	}
	for _, earlier := range a.open[:len(a.open)-1] {
		if slices.ContainsFunc(earlier.changes, func(other []byte) bool { return meet(change, other) }) {
			a.t.Fatalf("a change of %d does not wait for the group of %d", xid, earlier.xid)
		}
	}
	a.block.changes = append(a.block.changes, change)
}

// meet reports whether the order of two changes matters.
func meet(a, b []byte) bool {
	sameRow := bytes.Equal(a[1:5], b[1:5]) && bytes.Equal(a[6:], b[6:])
	return a[0] == 'T' || b[0] == 'T' || sameRow && (a[0] == 'D' || b[0] == 'D')
}

// deletion returns the Delete message for the row of an Insert message.
func deletion(insert []byte) []byte {
	return slices.Concat([]byte("D"), insert[1:5], []byte("K"), insert[6:])
}

// backlog returns an old feed whose transactions often build on recent ones, and skips for a few of them.
func backlog(t *testing.T) (*queuetest.Feed, *fixedGate) {
	feed, random := queuetest.NewFeed(t), rand.New(rand.NewPCG(1, 2))
	feed.Writer.Stamp(time.Now().Add(-time.Hour))
	gate := &fixedGate{skips: map[protocol.LSN]feedback.Skip{}}
	var inserts [][]byte
	for xid := protocol.XID(1); xid <= 1500; xid++ {
		table, size := protocol.RelationID(1+random.IntN(2)), 300
		if random.IntN(100) == 0 {
			size = 20_000
		}
		inserts = append(inserts, queuetest.Insert(table, fmt.Sprint(xid, strings.Repeat("a", size))))
		changes := [][]byte{inserts[len(inserts)-1]}
		switch n := random.IntN(300); {
		case n < 10:
			changes = append(changes, deletion(inserts[max(0, len(inserts)-1-random.IntN(60))]))
		case n < 12:
			changes = append(changes, queuetest.Truncate(table))
		case n < 16:
			gate.skips[queuetest.Position(xid)] = feedback.Skip{Whole: n%2 == 0, Rows: []uint64{1}}
		case n < 20:
			changes = nil
		}
		feed.Append(xid, changes...)
	}
	queuetest.Must(t, feed.Writer.Commit())
	return feed, gate
}

func TestGroupsCommitWhatThePlainStreamHasAndConfirmNoMore(t *testing.T) {
	feed, gate := backlog(t)
	plain, want := &sink{kept: &bytes.Buffer{}}, applier{t: t}
	sendAll(t, feed.Source(), gate, plain)
	want.read(plain.kept)
	crowded := memory.NewPool(feedback.DefaultMemory)
	for range 2000 {
		crowded.Join(nil)
	}
	// A table copy has ended between these two transactions.
	const beforeCopy, afterCopy = 700, 701
	copyFree := feedback.CopyFree{Since: queuetest.Start}.Interrupt(queuetest.End(beforeCopy), 0)
	copyFree.Since = queuetest.Position(afterCopy)

	for _, pool := range []*memory.Pool{nil, crowded} {
		socket, got := &sink{kept: &bytes.Buffer{}, pool: pool}, applier{t: t}
		sendInGroups(t, feed.Source(), gate, copyFree, socket)
		got.read(socket.kept)

		// The stream was stopped at its last change, so the last groups may be open.
		for _, w := range got.open {
			got.committed = append(got.committed, w.changes...)
		}
		if !slices.EqualFunc(got.committed, want.committed, bytes.Equal) {
			t.Errorf("got %d changes, want %d, or they differ", len(got.committed), len(want.committed))
		}
		if len(got.commits) < 20 || got.mostOpen > testWorkers || pool == nil && got.mostOpen < testWorkers {
			t.Errorf("got %d groups, and %d at a time", len(got.commits), got.mostOpen)
		}
		for _, m := range got.commits {
			last := protocol.XID(m.End / 100)
			if m.XID <= beforeCopy && last >= afterCopy || (m.Position == queuetest.Position(last)) != (m.XID == last) {
				t.Errorf("the group from %d to %d commits at %s", m.XID, last, m.Position)
			}
		}
	}
}
