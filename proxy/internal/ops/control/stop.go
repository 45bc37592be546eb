package control

import (
	"context"
	"errors"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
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
