package sender

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

// longestNap bounds a wait for a release time, because that time goes by the wall clock, which can be set.
const longestNap = time.Second

// slotGate is what a stream asks of a gates.Gate.
type slotGate interface {
	Admit(item feedback.Item, tally *gates.Tally, now time.Time) (feedback.Verdict, error)
	MeetGap(gap feedback.Gap, at feedback.Item) (closed bool, err error)
	Clear() bool
	Barrier() *gates.Barrier
	Changed() <-chan struct{}
}

// failoverGuard is what a stream asks of a guard.Guard.
type failoverGuard interface {
	State() *guard.State
	Changed() <-chan struct{}
}

// admit returns the gate's verdict on the next item.
func (st *logicalStream) admit(ctx context.Context, head queue.Head) (feedback.Verdict, error) {
	st.items.shapes.item = head.Position
	if st.MayDecide != nil {
		if err := st.MayDecide(); err != nil {
			return feedback.Verdict{}, err
		}
	}
	switch {
	case head.Position < st.pos, head.Unwanted:
		return feedback.Verdict{Action: feedback.Omit}, nil
	case head.LacksPrepare:
		return feedback.Verdict{}, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"the spool no longer has the changes of the prepared transaction %d, which commits at %s", head.XID, head.Position).
			WithDetail("They were spooled at its PREPARE, for a two-phase slot.").
			WithHint("If the consumer has prepared it, commit it there, and advance the slot to %s.", head.End)
	case head.Empty:
		return feedback.Verdict{Action: feedback.Send}, nil
	}
	if st.examined != head.Position {
		gap, err := st.reader.Gap(ctx, head, st.keepAlive)
		if err != nil {
			return feedback.Verdict{}, err
		}
		st.examined, st.itemGap = head.Position, gap
	}
	if st.itemGap.Set() {
		if closed, err := st.gate.MeetGap(st.itemGap, head.Item); closed || err != nil {
			return feedback.Verdict{Action: feedback.Held}, err
		}
	}
	for {
		verdict, err := st.gate.Admit(head.Item, &st.tally, st.items.now)
		if err != nil || verdict.Action != feedback.NeedTally {
			st.items.shapes.pass(verdict)
			return verdict, err
		}
		if err := st.source.NeedRows("a hold rule"); err != nil { // A reload has added one.
			return verdict, err
		}
		summary, err := st.reader.Fork().Summarize(ctx, verdict.Skip, st.keepAlive)
		if err != nil {
			return verdict, err
		}
		st.tally = gates.Tally{Position: head.Position, Skip: verdict.Skip, Left: st.items.shapes.judge(summary)}
	}
}

// enterSource reports whether the stream may read its source. If the gate holds the slot because the source lacks
// changes that the slot needs, enterSource waits until the gate or the route changes, and returns false.
func (st *logicalStream) enterSource(ctx context.Context) (entered bool, err error) {
	closed, err := st.gate.MeetGap(st.source.Gap(st.pos), feedback.Item{Position: st.pos})
	if !closed || err != nil {
		return err == nil, err
	}
	// Keepalives go on, so that a subscriber can copy the tables that it has added.
	if err := st.announce(); err != nil {
		return false, err
	}
	st.wait(ctx, nil, nil)
	return false, nil
}

// waitAtGate waits until the verdict on an item may have changed.
func (st *logicalStream) waitAtGate(ctx context.Context, head queue.Head, verdict feedback.Verdict) error {
	// A stream from there has the item, so the consumer may confirm that much.
	st.pos = max(st.pos, head.Before())
	if err := st.standBefore(head.Position); err != nil {
		return err
	}
	var due <-chan time.Time
	if !verdict.Release.IsZero() {
		due = time.After(min(time.Until(verdict.Release), longestNap))
	}
	st.wait(ctx, nil, due)
	return nil
}

// standBefore announces that the stream has nothing to send before a position. If that is as far as the gate's barrier,
// its keepalives have the barrier's stamp until it goes on.
func (st *logicalStream) standBefore(pos protocol.LSN) error {
	st.drain()
	barrier := st.gate.Barrier()
	switch {
	case barrier == nil || min(pos, st.limit()) < barrier.Position || st.began > barrier.Position:
		st.stamp = time.Time{}
	case !st.stamp.Equal(barrier.Stamp):
		st.abortAll() // A parallel worker would keep the locks of what it has applied.
		st.stamp = barrier.Stamp
		st.pingOwed.Store(true)
	}
	return st.announce()
}

// barred reports whether the stream stands at the gate's barrier.
func (st *logicalStream) barred() bool {
	barrier := st.gate.Barrier()
	return barrier != nil && st.stamp.Equal(barrier.Stamp)
}

// limit returns the highest position that the failover guard lets this stream send.
func (st *logicalStream) limit() protocol.LSN { return st.guard.State().Limit(st.source.History) }

// waitAtGuard waits until the standbys may have flushed an item's commit record.
func (st *logicalStream) waitAtGuard(ctx context.Context, head queue.Head) error {
	changed := st.guard.Changed()
	if head.End <= st.limit() {
		return nil
	}
	st.pos = max(st.pos, head.Before())
	if err := st.standBefore(head.Position); err != nil {
		return err
	}
	// No standby will ever have an item of an abandoned timeline.
	if st.source.Failure != nil && head.Position >= st.guard.State().Shared(st.source.History) {
		return st.failure()
	}
	st.wait(ctx, changed, nil)
	return nil
}
