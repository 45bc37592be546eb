package sender

import (
	"context"
	"encoding/binary"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

const (
	// maxRowBytes bounds the messages that one call returns. The client's process on the upstream holds them all.
	maxRowBytes = 256 << 20
	// rowsPatience is how long a call waits for a feed or a failover guard that does not move.
	rowsPatience = time.Minute
	// rowsNap is how often a call that waits looks whether its feed has stopped.
	rowsNap = 100 * time.Millisecond
)

// RowsRequest asks for a slot's items as the rows of a function that gets or peeks at changes.
type RowsRequest struct {
	Router Router
	Gate   *gates.Gate
	Call   feedback.ChangesCall
	// The rows are those of the items in [Call.From, End).
	End protocol.LSN
	// Omit is what the caller of an opaque plugin has not asked for.
	Omit protocol.Omissions
	// Paused reports whether the slot's feed has stopped for want of room.
	Paused func() bool
	// Row is given each row. data is valid until it returns.
	Row func(lsn protocol.LSN, xid protocol.XID, data []byte) error
}

// RowsResult says how far the rows go.
type RowsResult struct {
	// Reached is the position that a get confirms.
	Reached protocol.LSN
	// Short says that a direct slot may have had more, which the gate or a feed that has stopped keeps back.
	Short bool
}

// rowsReader goes through items as a stream does, and so gives the same messages. It stops where a stream would wait
// for the gate.
type rowsReader struct {
	*logicalStream
	request RowsRequest
	// rows and bytes count what has been returned, and passed is the end of the last item that has gone by.
	rows, bytes int
	passed      protocol.LSN
	// done says that no further item is wanted, and short is RowsResult.Short.
	done, short bool
	// waitingAt is the position at which the reader has waited since waitingSince.
	waitingAt    protocol.LSN
	waitingSince time.Time
}

// ReadRows returns once it has passed on all the rows. It waits for the feed and the failover guard to come that far.
func (s *Sender) ReadRows(ctx context.Context, request RowsRequest) (RowsResult, error) {
	st := &logicalStream{
		link: newLink(Consumer{}), router: request.Router, gate: request.Gate, guard: s.guard, pos: request.Call.From,
		items: newItemWriter(), pool: s.pool, keepAlive: ctx.Err,
	}
	st.items.opaque.omit, st.items.shapes.known = request.Omit, request.Gate.Shapes
	st.loan = st.pool.Join(func() { st.reader.Release() })
	defer st.loan.Close()
	st.loan.Resume()
	r := &rowsReader{logicalStream: st, request: request, passed: request.Call.From}
	for !r.done && st.pos < request.End {
		if request.Call.Satisfied(r.rows) {
			return RowsResult{Reached: r.passed}, nil
		}
		if err := r.next(ctx); err != nil {
			return RowsResult{}, err
		}
		if ctx.Err() != nil {
			return RowsResult{}, context.Cause(ctx)
		}
	}
	return RowsResult{Reached: max(r.passed, min(st.sent(), request.End)), Short: r.short}, nil
}

// next passes on the next item's rows, or waits for a moment.
func (r *rowsReader) next(ctx context.Context) error {
	if err := r.route(); err != nil {
		return err
	}
	grown := r.reader.Refresh().Changed()
	r.items.now = time.Now()
	if !r.entered {
		closed, err := r.gate.MeetGap(r.source.Gap(r.pos), feedback.Item{Position: r.pos})
		if err != nil {
			return err
		}
		if closed {
			return r.stopAtGate()
		}
		r.entered = true
	}
	head, found, err := r.reader.Head()
	switch {
	case err != nil:
		return r.unlessTrimmed(err)
	case !found:
		return r.awaitFeed(ctx, grown)
	case head.Position >= r.source.Until:
		r.pos, r.reader = max(r.pos, r.source.Until), nil
		return nil
	case head.Position >= r.request.End:
		r.pos, r.done = max(r.pos, head.Before()), true
		return nil
	}
	if moved := r.guard.Changed(); head.Position >= r.pos && head.End > r.limit() {
		if r.source.Failure != nil && head.Position >= r.guard.State().Shared(r.source.History) {
			return r.stop(r.failure())
		}
		return r.await(ctx, moved, "the failover guard")
	}
	return r.item(ctx, head)
}

// item passes on an item's rows, if the gate lets it through.
func (r *rowsReader) item(ctx context.Context, head queue.Head) error {
	verdict, err := r.admit(ctx, head)
	switch {
	case err != nil:
		return r.unlessTrimmed(err)
	case verdict.Action.Closed():
		r.pos = max(r.pos, head.Before())
		return r.stopAtGate()
	case verdict.Action == feedback.Omit:
		r.reader.Pass()
	default:
		r.reader.Open(verdict.Skip)
		r.items.begin(head.Received)
	}
	for r.reader.InItem() {
		part, err := r.reader.Next()
		if err != nil {
			return err
		}
		if part.Kind == queue.PartMessage && !part.Omitted && r.bytes+len(r.items.out)+part.Size > maxRowBytes {
			return protocol.Errorf(protocol.ProgramLimitExceeded,
				"a call cannot return more than %d MB of changes from a slot in the relay", maxRowBytes>>20).
				WithHint("Ask for less with upto_nchanges or upto_lsn, or stream from the slot.")
		}
		if err := r.items.add(part, r.reader); err != nil {
			return err
		}
		if !r.reader.InItem() || len(r.items.out) >= maxWriteSize && !r.inMessage() {
			if err := r.passOn(head); err != nil {
				return err
			}
		}
	}
	r.pos, r.passed = max(r.pos, head.End), max(r.passed, head.End)
	return nil
}

// passOn makes rows of the messages that have been written. A walsender gives no LSN to a message that another follows
// at the same LSN, whereas a row has it. So such messages wait for the next one.
func (r *rowsReader) passOn(head queue.Head) error {
	ended := !r.reader.InItem()
	r.park()
	defer r.loan.Resume()
	var waiting [][]byte
	flush := func(lsn protocol.LSN) error {
		for _, data := range waiting {
			r.rows, r.bytes = r.rows+1, r.bytes+len(data)
			if err := r.request.Row(lsn, head.XID, data); err != nil {
				return err
			}
		}
		waiting = waiting[:0]
		return nil
	}
	out, flushed := r.items.out, 0
	for at := 0; at < len(out); {
		end := at + 1 + int(binary.BigEndian.Uint32(out[at+1:]))
		m, err := protocol.ParseXLogData(out[at+5 : end])
		if err != nil {
			return err
		}
		at, waiting = end, append(waiting, m.Data)
		if m.Start == 0 && (!ended || at < len(out)) {
			continue
		}
		if m.Start == 0 || r.source.Has.WritesAtEnd() {
			m.Start = head.End
		}
		if err := flush(m.Start); err != nil {
			return err
		}
		flushed = at
	}
	r.items.out = out[:copy(out, out[flushed:])]
	return nil
}

// stopAtGate ends the rows at a closed gate. If that holds the slot because its backlog does not fit the call's
// options, the client is told so.
func (r *rowsReader) stopAtGate() error {
	hold := r.request.Gate.State().Hold
	if !hold.Gap.Set() {
		r.done, r.short = true, true
		return nil
	}
	return r.stop(protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"replication slot %q is held: %s", r.request.Gate.Slot, hold.Gap.Cause).
		WithHint("Use the options and settings of its last consumer, or run walrelay slot resume."))
}

// stop ends the rows early. It returns the cause if there are none, so a client gets the rows first and then the error.
func (r *rowsReader) stop(cause error) error {
	r.done, r.short = true, true
	if r.rows == 0 {
		return cause
	}
	return nil
}

// awaitFeed is for a reader that has had all the items of its view.
func (r *rowsReader) awaitFeed(ctx context.Context, grown <-chan struct{}) error {
	r.pos = max(r.pos, min(r.reader.Reached(), r.source.Until))
	switch {
	case r.pos >= min(r.source.Until, r.request.End):
		return nil
	case r.source.Failure != nil && r.source.Until == protocol.MaxLSN:
		return r.stop(r.failure())
	case r.request.Paused() && r.rows > 0: // The feed may be waiting for the room that this consumer is about to free.
		return r.stop(nil)
	}
	return r.await(ctx, grown, "its feed")
}

// await waits for a moment, or for a change of what it names.
func (r *rowsReader) await(ctx context.Context, changed <-chan struct{}, what string) error {
	if r.waitingAt != r.pos || r.waitingSince.IsZero() {
		r.waitingAt, r.waitingSince = r.pos, time.Now()
	}
	if time.Since(r.waitingSince) > rowsPatience {
		return protocol.Errorf(protocol.CannotConnectNow,
			"replication slot %q has waited for %s for a minute, at %s", r.request.Gate.Slot, what, r.pos).
			WithHint("Run walrelay status to see why.")
	}
	r.park()
	defer r.loan.Resume()
	select {
	case <-changed:
	case <-time.After(rowsNap):
	case <-ctx.Done():
	}
	return nil
}
