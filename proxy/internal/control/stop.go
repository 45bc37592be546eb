package control

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/queue"
)

func (s *Server) stopBefore(ctx context.Context, c command[admin.StopRequest]) (outcome admin.Outcome, err error) {
	if err := checkSelector(c.args.Selector, false); err != nil {
		return outcome, err
	}
	if c.args.Empty() {
		return outcome, protocol.Errorf(protocol.InvalidParameterValue, "a stop point needs a transaction ID, an LSN or a time")
	}
	err = s.read(ctx, c.name, func(r *reading) error {
		stop, item, err := r.findStop(c.args.Selector)
		if err != nil {
			return err
		}
		searched := r.End
		if item.Position != 0 {
			r.settle(item)
		}
		outcome, err = s.steer(ctx, r.Queue, c.actor, func(st steering) error {
			// It may have arrived since the search.
			if item.Position == 0 {
				head, _, err := r.scan(searched, protocol.MaxLSN).Find(func(h queue.Head) bool { return stop.Blocks(h.Item) })
				if item = head.Item; err != nil {
					return err
				}
			}
			return r.placeStop(st, stop, item, c.args.CatchUp)
		})
		return err
	})
	return outcome, err
}

// findStop returns the stop point that a selector asks for, and the first item behind it, if that is spooled.
func (r *reading) findStop(s admin.Selector) (stop feedback.Stop, item feedback.Item, err error) {
	take := func(_ *queue.Scanner, head queue.Head) error { item = head.Item; return nil }
	switch {
	case len(s.XIDs) > 0:
		stop.XID, err = s.XIDs[0], r.byXID(s.XIDs, take)
	case len(s.LSNs) == 0:
		stop.Time, err = s.Time, r.named(s, take)
		if since, sinceErr := queue.CompleteSince(r.Locate, r.Start, r.ctx.Err); sinceErr == nil && s.Time.Before(since) {
			return stop, item, passed(admin.Point{Time: s.Time}, r.applied)
		}
	case s.LSNs[0] < r.Start:
		return stop, item, passed(admin.Point{LSN: s.LSNs[0]}, r.applied)
	default:
		stop.Position, err = s.LSNs[0], r.first(s.LSNs[0], func(queue.Head) bool { return true }, take, "")
	}
	// A mistyped ID would never be met.
	if missing, is := errors.AsType[notFoundError](err); is && (stop.XID == 0 || missing.running) {
		err = nil
	}
	return stop, item, err
}

func passed(at admin.Point, applied protocol.LSN) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "cannot stop before %s: the consumer has already passed it", at).
		WithDetail("It has reported all before %s.", applied).WithHint("To keep later transactions from it, run walrelay slot pause.")
}

func (r *reading) placeStop(st steering, stop feedback.Stop, item feedback.Item, catchUp bool) error {
	if item.Position != 0 {
		if err := r.checkAhead(st, item, "stop before"); err != nil {
			return err
		}
		stop = feedback.Stop{Position: item.Position, XID: item.XID, CatchUp: catchUp}
	} else if catchUp {
		return protocol.Errorf(protocol.UndefinedObject, "cannot catch up with %s, which is not in the queue yet", stopText(stop))
	}
	before, text := st.Gate, "set a stop point before "+stopText(stop)
	if st.Gate = before.StopBefore(stop); before.Stop.Set() {
		text += ", in place of the one before " + stopText(before.Stop)
	}
	if catchUp {
		text += "; waived the delay up to there"
	} else if before.Stop.CatchUp && !before.Stop.Reached {
		text += "; the delay counts again"
	}
	if before.Paused && !st.Paused {
		text += ", and ended the pause"
	}
	if st.did(audit.StopBefore, "%s", text); item.Position == 0 {
		st.warn("that is not in the queue yet")
	}
	return nil
}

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
