package sender

import (
	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// follower is the part of a logical stream that passes transactions on while they run.
//
// It keeps the upstream's order of blocks and items, because a parallel worker applies each block at once. So it joins
// a transaction only at its first block, and only if no later item has been sent. Whenever it cannot go on with one, it
// sends a Stream Abort, and the consumer gets the transaction whole after its commit.
type follower struct {
	// streaming is the consumer's option.
	streaming protocol.Streaming
	// log is the log that is followed, or nil. next is its first event that has not been dealt with.
	log  *feedlog.Log
	next feedlog.EventID
	// since is where the stream stood when it began to follow that log.
	since protocol.LSN
	// guarded is where the guard must get for the next event to be sent, or zero if that does not wait for the guard.
	guarded protocol.LSN
	// joined has the transactions of which the consumer has had a block, with the tables that they have defined.
	joined map[*feedlog.Stage]streamedTables
}

// follow has the stream follow its source if that is the slot's last one, and has just what the consumer asks for.
func (st *logicalStream) follow() {
	f, log := &st.follower, st.source.Log
	if f.streaming == protocol.StreamingOff || !st.source.Exact() {
		log = nil
	}
	if log != f.log {
		st.abortAll()
		f.log, f.next, f.since = log, 0, st.pos
	}
}

// forward sends the next event, if that lies no later than a position and the guard's limit. It reports whether it has.
func (st *logicalStream) forward(until, limit protocol.LSN) (sent bool, err error) {
	f := &st.follower
	f.guarded = 0
	if f.log == nil || st.reader.Ended() { // Another share may have the seat by now.
		st.abortAll()
		return false, nil
	}
	for stage := range f.joined {
		if stage.Lost() || !st.gate.Clear() {
			st.abort(stage)
		}
	}
	for f.next < st.reader.View().Events {
		e, id, found := f.log.Event(f.next)
		if id > f.next {
			st.abortAll()
		}
		f.next = id
		_, joined := f.joined[e.Stage]
		joins := found && !joined && st.mayJoin(e)
		if !found || (joined || joins) && e.After > min(until, limit) {
			if e.After > limit {
				f.guarded = e.After
			}
			return false, nil
		}
		f.next++
		if joins && e.Stage.Join() {
			f.joined[e.Stage], joined = streamedTables{}, true
		}
		if joined {
			return true, st.sendEvent(e)
		}
	}
	return false, nil
}

// mayJoin reports whether the stream may begin to follow a transaction at an event.
func (st *logicalStream) mayJoin(e feedlog.Event) bool {
	return e.First() && e.After >= st.follower.since && st.gate.Clear() && !st.barred()
}

func (st *logicalStream) sendEvent(e feedlog.Event) error {
	if e.Message != nil {
		m, err := protocol.ParseStreamControl(e.Message)
		if err != nil {
			return err
		}
		st.control(m, e.FirstLSN)
		if m.Kind == protocol.OutStreamCommit || m.SubXID == m.XID {
			st.leave(e.Stage)
		} else {
			st.follower.joined[e.Stage].rollBack(m.SubXID)
		}
		return st.flush()
	}
	reader, err := e.Stage.Read(e.From, e.To)
	if err != nil { // The stage has just been lost, or there is no file descriptor to spare.
		if e.First() {
			st.leave(e.Stage)
		} else {
			st.abort(e.Stage)
		}
		return nil // The consumer gets the transaction whole.
	}
	defer reader.Close()
	st.control(protocol.StreamControl{Kind: protocol.OutStreamStart, XID: e.Stage.XID, First: e.First()}, e.FirstLSN)
	if err := st.sendBlock(e.Stage, reader); err != nil {
		st.Conn.Close() // Nothing else can follow half a block.
		return err
	}
	st.control(protocol.StreamControl{Kind: protocol.OutStreamStop}, e.LastLSN)
	return st.flushThen(yield)
}

func (st *logicalStream) sendBlock(stage *feedlog.Stage, reader *feedlog.StageReader) error {
	block := blockWriter{items: &st.items, seat: st.reader.Seat(), tables: st.follower.joined[stage]}
	for reader.More() {
		if err := reader.Next(block.add); err != nil {
			return err
		}
		if len(st.items.out) >= min(st.writeSize(), maxWriteSize)/2 {
			st.park()
			err := st.write()
			st.loan.Resume()
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// commitJoined sends just the commit of an item whose changes the consumer has been streamed, and reports whether it
// has. It aborts what was streamed if the verdict is anything but to send the whole item.
func (st *logicalStream) commitJoined(head queue.Head, verdict feedback.Verdict) (done bool) {
	for stage := range st.follower.joined {
		switch {
		case stage.XID != head.XID:
			if verdict.Action.Closed() {
				st.abort(stage)
			}
		case verdict.Action == feedback.Send && verdict.Skip.Empty() && stage.Commit() == head.Position:
			end := protocol.StreamControl{
				Kind: protocol.OutStreamCommit, XID: head.XID, Position: head.Position, End: head.End, Time: head.Committed,
			}
			if head.Phase == feedback.Prepare {
				end.Kind, end.GID = protocol.OutStreamPrepare, st.reader.GID()
			}
			st.items.shapes.noteStreamed(st.follower.joined[stage])
			st.control(end, head.End)
			st.leave(stage)
			done = true
		default:
			st.abort(stage)
		}
	}
	return done
}

func (st *logicalStream) abortAll() {
	for stage := range st.follower.joined {
		st.abort(stage)
	}
}

// abort has the consumer discard a transaction. The message has no position, which a subscriber would take as applied.
func (st *logicalStream) abort(stage *feedlog.Stage) {
	st.control(protocol.StreamControl{
		Kind: protocol.OutStreamAbort, XID: stage.XID, SubXID: stage.XID, Time: st.items.now,
	}, 0)
	st.leave(stage)
}

// leave ends the following of a transaction. A consumer that applies it only now has its definitions from now on.
func (st *logicalStream) leave(stage *feedlog.Stage) {
	for table := range st.follower.joined[stage] {
		delete(st.items.defined, table)
	}
	delete(st.follower.joined, stage)
	stage.Leave()
}

func (st *logicalStream) control(m protocol.StreamControl, lsn protocol.LSN) {
	st.drain()
	data := m.Append(nil, st.follower.streaming)
	st.items.write(lsn, len(data), data)
}
