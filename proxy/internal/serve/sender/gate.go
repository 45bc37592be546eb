package sender

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool"
)

// longestNap bounds a wait for a release time, which goes by the wall clock. That can be set.
const longestNap = time.Second

// slotGate is what a stream asks of a gates.Gate.
type slotGate interface {
	Admit(item feedback.Item, tally *gates.Tally, now time.Time) (feedback.Verdict, error)
	MeetGap(gap feedback.Gap, at feedback.Item) (closed bool, err error)
	Changed() <-chan struct{}
}

// failoverGuard is what a stream asks of a guard.Guard.
type failoverGuard interface {
	State() *guard.State
	Changed() <-chan struct{}
}

// admit returns the gate's verdict on the next item.
func (st *logicalStream) admit(ctx context.Context, head queue.Head, view *spool.FeedView) (feedback.Verdict, error) {
	switch {
	case head.Position < st.pos, head.Unwanted:
		return feedback.Verdict{Action: feedback.Omit}, nil
	case head.Empty:
		return feedback.Verdict{Action: feedback.Send}, nil
	}
	// A large item takes a while to read, and the consumer must not time out.
	tick := func() error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return st.flush()
	}
	if st.examined != head.Position {
		gap, err := st.source.GapIn(head, st.reader, view, tick)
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
			return verdict, err
		}
		summary, err := st.source.Summarize(st.reader.Fork(), view, verdict.Skip, tick)
		if err != nil {
			return verdict, err
		}
		st.tally = gates.Tally{Position: head.Position, Skip: verdict.Skip, Left: summary.Left}
	}
}

// enterLeg reports whether the stream may read its source. If that lacks something, it waits instead.
func (st *logicalStream) enterLeg(ctx context.Context) (entered bool, err error) {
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
	// A stream from the item's own position has the item, so the consumer may confirm that much.
	st.pos = max(st.pos, head.Position)
	if err := st.announce(); err != nil {
		return err
	}
	var due <-chan time.Time
	if !verdict.Release.IsZero() {
		due = time.After(min(time.Until(verdict.Release), longestNap))
	}
	st.wait(ctx, nil, due)
	return nil
}

// limit returns the position that the failover guard lets nothing pass.
func (st *logicalStream) limit() protocol.LSN { return st.guard.State().Limit(st.source.History) }

// waitAtGuard waits until an item may have become safe.
func (st *logicalStream) waitAtGuard(ctx context.Context, head queue.Head) error {
	changed := st.guard.Changed()
	if head.End <= st.limit() {
		return nil
	}
	st.pos = max(st.pos, head.Position)
	if err := st.announce(); err != nil {
		return err
	}
	// An item of an abandoned timeline never will.
	if st.source.Failure != nil && head.Position >= st.guard.State().Shared(st.source.History) {
		return st.failure()
	}
	st.wait(ctx, changed, nil)
	return nil
}
