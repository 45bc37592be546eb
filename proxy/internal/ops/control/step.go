package control

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

// errStepOutdated says that the next item changed while it was read. The step is then prepared again.
var errStepOutdated = errors.New("the next item has changed")

// preparedStep is what a step has read from the spool before it takes the gate's lock.
type preparedStep struct {
	// from is where the search began, and skipped are the wholly skipped items that it passed.
	from    protocol.LSN
	skipped []feedback.Item
	// next is the first item that is not skipped whole, and summary was counted under its skip.
	next    queue.Head
	skip    feedback.Skip
	summary queue.Summary
}

func (s *Server) step(ctx context.Context, c command[admin.Selector]) (outcome admin.Outcome, err error) {
	if err := checkSelector(c.args, false); err != nil {
		return outcome, err
	}
	err = s.read(c.name, func(r *reading) error {
		outcome, err = r.step(ctx, c.actor, c.args)
		return err
	})
	return outcome, err
}

// step lets the next item through, which must be the selected item unless the selector is empty. The item may be large,
// so it is read outside the gate's lock, and the slot's stream goes on meanwhile.
func (r *reading) step(ctx context.Context, actor audit.Actor, selector admin.Selector) (admin.Outcome, error) {
	var expected queue.Head
	if !selector.Empty() {
		if err := r.named(ctx, selector, keepHead(&expected)); err != nil {
			return admin.Outcome{}, err
		}
	}
	for {
		prepared, refusal := r.prepareStep(ctx, expected)
		outcome, err := r.steer(ctx, actor, func(st steering) error {
			if refusal != nil { // It is returned here, so that a queue that cannot be steered at all says so first.
				return refusal
			}
			if err := r.confirmStep(ctx, st, prepared); err != nil {
				return err
			}
			return r.takeStep(st, prepared, !selector.Empty())
		})
		if !errors.Is(err, errStepOutdated) {
			return outcome, err
		}
	}
}

// prepareStep finds and reads the first item that the gate keeps from the consumer and that is not skipped whole.
// That must be the expected item, unless expected is zero.
func (r *reading) prepareStep(ctx context.Context, expected queue.Head) (p preparedStep, err error) {
	state := r.gate.State()
	if gap := state.Hold.Gap; gap.Set() {
		return p, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"replication slot %q is held: %s", r.gate.Slot, gap.Cause).
			WithHint("To accept that and go on step by step, set a stop point, and run walrelay slot resume.")
	}
	if err := r.refresh(); err != nil {
		return p, err
	}
	p.from = state.Undecided(r.delivery, r.applied)
	scanner, kept := r.scan(p.from, r.End), false
	next, found, err := scanner.Find(ctx, func(h queue.Head) bool {
		p.skip = r.gate.Skip(h.Position)
		kept = kept || state.Keeps(r.gate.Policy(), h.Item, p.skip, time.Now())
		if p.skip.Whole {
			p.skipped = append(p.skipped, h.Item)
		}
		return !p.skip.Whole
	})
	name := audit.Item(next.XID, next.Position)
	switch {
	case !found:
		return p, cmp.Or[error](err, protocol.Errorf(protocol.UndefinedObject,
			"no transaction is waiting in the queue of slot %q", r.gate.Slot))
	case !kept:
		return p, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "nothing keeps %s from the consumer", name).
			WithHint("To go through the queue step by step, run walrelay slot pause first.")
	case expected.Position != 0 && expected.Position != next.Position:
		return p, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"%s is not the next; %s is", audit.Item(expected.XID, expected.Position), name).
			WithHint("To get to a later one, run walrelay queue stop-before --catch-up.")
	}
	p.next = next
	forecast := r.forecast()
	forecast.unread = r.applied // The consumer may not have been sent what earlier steps have let through.
	p.summary, err = forecast.summarize(ctx, scanner, next, applicable(p.skip, next))
	return p, err
}

// confirmStep returns errStepOutdated unless prepareStep would find the same now. It runs under the gate's lock, and
// reads one header from the spool.
func (r *reading) confirmStep(ctx context.Context, st steering, p preparedStep) error {
	if err := r.refresh(); err != nil {
		return err
	}
	from, skip := st.Undecided(st.Delivery, r.applied), st.Skip(p.next.Position)
	sameSkip := skip.Equal(p.skip) && skip.Numbering == p.skip.Numbering
	if st.Hold.Gap.Set() || from < p.from || from > p.next.Position || !sameSkip {
		return errStepOutdated
	}
	keeps := func(item feedback.Item) bool {
		return st.Keeps(r.gate.Policy(), item, st.Skip(item.Position), time.Now())
	}
	unskipped := func(item feedback.Item) bool { return !st.Skip(item.Position).Whole }
	before := slices.DeleteFunc(p.skipped, func(item feedback.Item) bool { return item.Position < from })
	if slices.ContainsFunc(before, unskipped) || !keeps(p.next.Item) && !slices.ContainsFunc(before, keeps) {
		return errStepOutdated
	}
	// After a fork or a change of key, the same position can stand for other changes.
	head, found, err := r.scan(p.next.Position, p.next.Position+1).Next(ctx)
	if err == nil && (!found || !head.Same(p.next)) {
		return errStepOutdated
	}
	return err
}

// takeStep lets the prepared item through. named says that the operator has named that item.
func (r *reading) takeStep(st steering, p preparedStep, named bool) error {
	next := p.next.Item
	name, t := audit.Item(next.XID, next.Position), r.transaction(p.next, p.summary, applicable(p.skip, p.next))
	// An operator who does not name the item has not seen that it is going to be held.
	if t.Hold != "" && !named && !st.PointsAt(next) {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the next is %s, and %s", name, t.Hold).
			WithDetail("It has %s.", t.Brief()).WithHint("To let it through, name it with --lsn %s.", next.Position)
	}
	st.dropStale(next)
	if st.Delivery.Passed == 0 {
		st.warn("the slot's consumer is not connected, and gets it when it is")
	}
	before, then := st.Gate, ""
	st.Gate = before.Step(next)
	if st.Stop != before.Stop || st.Hold != before.Hold {
		then = ", and paused the slot after it"
	}
	st.did(audit.Step, "let through %s (%s)%s", name, t.Brief(), then)
	t.ReleaseTime, t.Stop, t.Hold = st.Release(r.gate.Policy(), next), false, ""
	st.outcome.Transactions = append(st.outcome.Transactions, t)
	return nil
}
