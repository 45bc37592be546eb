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
		return outcome, protocol.Errorf(protocol.InvalidParameterValue,
			"a stop point needs a transaction ID, an LSN or a time")
	}
	err = s.read(c.name, func(r *reading) error {
		outcome, err = r.stopBefore(ctx, c.actor, c.args)
		return err
	})
	return outcome, err
}

// stopBefore sets a stop point. Its item may arrive at any moment, and the stream must not pass it unnoticed, so the
// search ends under the gate's lock. All that was spooled before the lock is taken is searched outside it.
func (r *reading) stopBefore(ctx context.Context, actor audit.Actor, request admin.StopRequest) (admin.Outcome, error) {
	stop, item, err := r.findStop(ctx, request.Selector)
	if err != nil {
		return admin.Outcome{}, err
	}
	searched := r.End
	searchArrivals := func() error {
		if item.Position != 0 {
			return nil
		}
		if err := r.refresh(); err != nil {
			return err
		}
		scanner := r.scan(searched, protocol.MaxLSN)
		head, _, err := scanner.Find(ctx, func(h queue.Head) bool { return stop.Blocks(h.Item) })
		item, searched = head.Item, r.End
		return err
	}
	if err := searchArrivals(); err != nil {
		return admin.Outcome{}, err
	}
	if item.Position != 0 {
		r.settle(ctx, item)
	}
	return r.steer(ctx, actor, func(st steering) error {
		if err := searchArrivals(); err != nil {
			return err
		}
		return r.placeStop(st, stop, item, request.CatchUp)
	})
}

// findStop returns the stop point that a selector asks for, and the first item that it blocks, if that is spooled.
func (r *reading) findStop(ctx context.Context, s admin.Selector) (stop feedback.Stop, item feedback.Item, err error) {
	var head queue.Head
	switch {
	case len(s.XIDs) > 0:
		stop.XID, err = s.XIDs[0], r.byXID(ctx, s.XIDs, keepHead(&head))
	case len(s.LSNs) == 0:
		stop.Time, err = s.Time, r.named(ctx, s, keepHead(&head))
		since, sinceErr := queue.CompleteSince(ctx, r.items.Locate, r.Start)
		if sinceErr == nil && s.Time.Before(since) {
			return stop, item, passed(admin.Point{Time: s.Time}, r.applied)
		}
	case s.LSNs[0] < r.Start:
		return stop, item, passed(admin.Point{LSN: s.LSNs[0]}, r.applied)
	default:
		stop.Position, err = s.LSNs[0], r.first(ctx, s.LSNs[0], anyHead, keepHead(&head), "")
	}
	// A stop point may lie in the future. An ID must be that of a running transaction then, since a mistyped ID would
	// never be met.
	if missing, is := errors.AsType[notFoundError](err); is && (stop.XID == 0 || missing.running) {
		err = nil
	}
	return stop, head.Item, err
}

func passed(at admin.Point, applied protocol.LSN) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"cannot stop before %s: the consumer has already passed it", at).
		WithDetail("It has reported all before %s.", applied).
		WithHint("To keep later transactions from it, run walrelay slot pause.")
}

// placeStop puts a stop point into the gate's draft. The item is zero if nothing in the queue is blocked yet.
func (r *reading) placeStop(st steering, stop feedback.Stop, item feedback.Item, catchUp bool) error {
	if item.Position != 0 {
		if err := r.checkAhead(st, item, "stop before"); err != nil {
			return err
		}
		stop = feedback.Stop{Position: item.Position, XID: item.XID, CatchUp: catchUp}
	} else if catchUp {
		return protocol.Errorf(protocol.UndefinedObject,
			"cannot catch up with %s, which is not in the queue yet", stopText(stop))
	}
	before, text := st.Gate, "set a stop point before "+stopText(stop)
	st.Gate = before.StopBefore(stop)
	if before.Stop.Set() {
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
	st.did(audit.StopBefore, "%s", text)
	if item.Position == 0 {
		st.warn("that is not in the queue yet")
	}
	return nil
}
