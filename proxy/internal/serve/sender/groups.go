package sender

import (
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// group is some consecutive transactions that a subscriber gets as one streamed transaction.
type group struct {
	feedback.Batch
	// xid is the first transaction's, and last is the last transaction.
	xid          protocol.XID
	last         feedback.Item
	transactions int
	footprint    *feedback.Footprint
	// started says that the subscriber has had a block of it.
	started bool
}

// groupWriter turns the messages of committed transactions into blocks, as if those were still running. A subscriber
// gives each group to a worker, and reads no further than a group's commit until that worker is done. So a change that
// builds on an earlier group is sent after that group's commit, and otherwise before it.
//
// No message in a block has an LSN. A subscriber confirms the highest one that it has seen, even while workers run.
type groupWriter struct {
	items *itemWriter
	// open has the groups whose commits have not been sent, oldest first.
	open []*group
	// current is the last of those while it takes transactions, and otherwise nil.
	current *group
	inBlock bool
	// committed is called after each commit has been written.
	committed func(*group)
	// keys has the key of each table, as the connection was last sent it. It is nil if there will be no groups.
	keys map[protocol.RelationID]protocol.TableKey
	// watched is the footprint of the plain batch that is being sent and that of the one before, if they are wanted.
	// collided says that a change of the one would have had to wait for the other.
	watched, watchedBefore *feedback.Footprint
	collided               bool
	// scratch is storage for a message.
	scratch []byte
}

// begin starts a group with an item, once fewer than that many groups are open.
func (w *groupWriter) begin(head queue.Head, workers int, now time.Time) {
	w.commit(len(w.open) + 1 - workers)
	w.current = &group{xid: head.XID, footprint: feedback.NewFootprint(workers)}
	w.current.Group, w.current.From, w.current.Began = true, head.Position, now
	w.open = append(w.open, w.current)
	clear(w.items.defined) // A worker knows only the definitions that it was sent.
}

// end closes the current group, if there is one. Its worker goes on with what it has been sent.
func (w *groupWriter) end() {
	if w.current != nil {
		w.stopBlock()
		w.current = nil
		clear(w.items.defined)
	}
}

// commitAll must come before any message that is no part of a group, apart from a keepalive.
func (w *groupWriter) commitAll() {
	w.end()
	w.commit(len(w.open))
}

// commit writes the commits of the n oldest groups.
func (w *groupWriter) commit(n int) {
	if n <= 0 {
		return
	}
	w.stopBlock()
	for _, g := range w.open[:n] {
		m := protocol.StreamControl{
			Kind: protocol.OutStreamCommit, XID: g.xid, Position: g.last.Position, End: g.To, Time: g.last.Committed,
		}
		if g.transactions > 1 {
			m.Position++ // No transaction commits there, so ALTER SUBSCRIPTION ... SKIP of one cannot skip them all.
		}
		if g.started {
			w.control(m, g.To)
		}
		w.committed(g)
	}
	w.open = slices.Delete(w.open, 0, n)
}

// add writes a message of the current group, or the beginning of a long one.
func (w *groupWriter) add(size int, data []byte) {
	g, kind := w.current, protocol.OutputKind(data[0])
	// A subscriber makes no use of the origin.
	if kind == protocol.OutBegin || kind == protocol.OutOrigin || kind == protocol.OutCommit {
		return
	}
	if !w.inBlock {
		w.control(protocol.StreamControl{Kind: protocol.OutStreamStart, XID: g.xid, First: !g.started}, 0)
		w.inBlock, g.started = true, true
	}
	w.scratch = protocol.AppendStreamedKind(w.scratch[:0], kind, g.xid)
	w.items.put(0, size-1+len(w.scratch), w.scratch)
	w.items.out = append(w.items.out, data[1:]...)
}

// beforeDefinition comes before a table's definition is written. It commits the groups that may be from before the DDL
// which made the upstream send that. The table may have had another key in them, or another name, such as that of a
// partition.
func (w *groupWriter) beforeDefinition(d *feedlog.Definition, relation []byte) {
	if w.keys == nil {
		return
	}
	w.keys[d.Table], _ = protocol.ParseTableKey(relation) // Going without a key is safe.
	n := 0
	for n < len(w.open)-1 && (d.Sent || w.open[n].From <= d.Since) {
		n++
	}
	w.commit(n)
}

// beforeChange comes before a change is written. It commits the groups that the change has to wait for.
func (w *groupWriter) beforeChange(part *queue.Part) {
	if w.current == nil && w.watched == nil || len(part.Changes) == 0 {
		return
	}
	touch := feedback.Touch{Op: part.Changes[0].Op}
	if part.ChangesRow() {
		touch.Table = part.Changes[0].Relation
		touch.Found, touch.Left = w.keys[touch.Table].Rows(part.Data)
	}
	if w.current == nil {
		w.collided = w.collided || w.watchedBefore != nil && w.watchedBefore.Blocks(touch)
		w.watched.Add(touch)
		return
	}
	for n := len(w.open) - 1; n > 0; n-- {
		if w.open[n-1].footprint.Blocks(touch) {
			w.commit(n)
			break
		}
	}
	w.current.footprint.Add(touch)
}

// watch comes before each batch. If on is set, it is a plain one whose changes are compared with those of the last.
func (w *groupWriter) watch(on bool) {
	w.watched, w.watchedBefore, w.collided = nil, w.watched, false
	if on {
		w.watched = feedback.NewFootprint(feedback.MaxWorkers)
	} else {
		w.watchedBefore = nil
	}
}

func (w *groupWriter) stopBlock() {
	if w.inBlock {
		w.control(protocol.StreamControl{Kind: protocol.OutStreamStop}, 0)
		w.inBlock = false
	}
}

func (w *groupWriter) control(m protocol.StreamControl, lsn protocol.LSN) {
	w.scratch = m.Append(w.scratch[:0], protocol.StreamingParallel)
	w.items.put(lsn, len(w.scratch), w.scratch)
}

// uncommitted returns the position before which no transaction waits for its group's commit.
func (w *groupWriter) uncommitted() protocol.LSN {
	if len(w.open) == 0 {
		return protocol.MaxLSN
	}
	return w.open[0].From
}

// held returns about how many bytes release would free.
func (w *groupWriter) held() (bytes int) {
	for _, g := range w.open {
		bytes += g.footprint.Size()
	}
	if w.watched != nil {
		bytes += 2 * w.watched.Size()
	}
	return bytes
}

// release forgets what the open groups have changed. The next change then waits for their commits.
func (w *groupWriter) release() {
	for _, g := range w.open {
		g.footprint.Forget()
	}
	w.watch(false)
}
