package control

import (
	"cmp"
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

func (s *Server) step(ctx context.Context, c command[admin.Selector]) (outcome admin.Outcome, err error) {
	if err := checkSelector(c.args, false); err != nil {
		return outcome, err
	}
	err = s.read(ctx, c.name, func(r *reading) error {
		var expected queue.Head
		if !c.args.Empty() {
			if err := r.named(c.args, func(_ *queue.Scanner, head queue.Head) error { expected = head; return nil }); err != nil {
				return err
			}
		}
		outcome, err = s.steer(ctx, r.Queue, c.actor, func(st steering) error { return r.takeStep(st, expected) })
		return err
	})
	return outcome, err
}

// takeStep lets the next item through, which must be the expected one unless that is zero.
func (r *reading) takeStep(st steering, expected queue.Head) error {
	if gap := st.Hold.Gap; gap.Set() {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q is held: %s", r.Slot, gap.Cause).
			WithHint("To accept that and go on step by step, set a stop point, and run walrelay slot resume.")
	}
	scanner, next, err := r.nextAtGate(st)
	if err != nil {
		return err
	}
	name := audit.Item(next.XID, next.Position)
	if expected.Position != 0 && expected.Position != next.Position {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "%s is not the next; %s is", audit.Item(expected.XID, expected.Position), name).
			WithHint("To get to a later one, run walrelay queue stop-before --catch-up.")
	}
	t, err := r.describeAt(scanner, next)
	if err != nil {
		return err
	}
	// Whoever steps blindly has not seen it.
	if t.Hold != "" && expected.Position == 0 && !t.Stop && st.Hold.Position != next.Position {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the next is %s, and %s", name, t.Hold).
			WithDetail("It has %s.", t.Brief()).WithHint("To let it through, name it with --lsn %s.", next.Position)
	}
	if st.dropStale(next.Item); st.Delivery.Passed == 0 {
		st.warn("the slot's consumer is not connected, and gets it when it is")
	}
	before, then := st.Gate, ""
	if st.Gate = before.Step(next.Item); st.Stop != before.Stop || st.Hold != before.Hold {
		then = ", and paused the slot after it"
	}
	st.did(audit.Step, "let through %s (%s)%s", name, t.Brief(), then)
	t.ReleaseTime, t.Stop, t.Hold = st.Release(r.Policy(), next.Item), false, ""
	st.outcome.Transactions = append(st.outcome.Transactions, t)
	return nil
}

// nextAtGate finds the first item that the gate keeps from the consumer and that is not skipped.
func (r *reading) nextAtGate(st steering) (*queue.Scanner, queue.Head, error) {
	if err := r.refresh(); err != nil {
		return nil, queue.Head{}, err
	}
	scanner := r.scan(max(r.applied, st.Delivery.Passed, st.Stepped), r.End)
	closed := false
	head, found, err := scanner.Find(func(h queue.Head) bool {
		skip := st.Skip(h.Position)
		verdict, _ := st.Decide(r.Policy(), h.Item, skip, &feedback.Tally{}, time.Now())
		closed = closed || verdict.Action.Closed()
		return !skip.Whole
	})
	if !found {
		return nil, head, cmp.Or[error](err, protocol.Errorf(protocol.UndefinedObject, "no transaction is waiting in the queue of slot %q", r.Slot))
	}
	if !closed {
		return nil, head, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "nothing keeps %s from the consumer", audit.Item(head.XID, head.Position)).
			WithHint("To go through the queue step by step, run walrelay slot pause first.")
	}
	return scanner, head, nil
}
