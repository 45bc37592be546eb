package slots

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/spool"
)

// CreateAt makes an operator's slot at a point of the spool, or with the zero point at its
// end. With a database it is a logical one, on a feed of those publications.
func (r *Registry) CreateAt(ctx context.Context, actor audit.Actor, name protocol.SlotName, wanted admin.NewSlot) error {
	at := wanted.At
	s := spool.Slot{Name: name, Phase: spool.SlotOwned}
	var err error
	switch {
	case wanted.Database != "" || wanted.Feed != "":
		s.Logical, s.Flushed, err = r.placeOnFeed(ctx, wanted)
	case !r.Config.Upstream.Physical:
		err = ErrNotPhysical
	default:
		s.Flushed, err = r.walPosition(at)
	}
	if err != nil {
		return err
	}
	return r.createInPast(ctx, name, func() (spool.Slot, spool.AuditEntry, error) {
		if at == (admin.Point{}) && s.Logical == nil {
			s.Flushed = r.Spool.WAL().View().End()
		}
		return s, actor.Entry(name, audit.Create, "created the slot at %s", s.Flushed), r.checkSpooled(s)
	}, func() {})
}

// createInPast adds the slot that place returns, and then calls added. Both run under the
// lock, while nothing is trimmed and no feed ends.
func (r *Registry) createInPast(ctx context.Context, name protocol.SlotName, place func() (spool.Slot, spool.AuditEntry, error), added func()) error {
	if err := r.claimName(ctx, name, true); err != nil {
		return err
	}
	unlock, err := r.holdSpool(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	return r.change(func() error {
		record, entry, err := place()
		record.InactiveSince = time.Now()
		s := &slot{Slot: record}
		if err == nil {
			err = r.addLocked(s)
		}
		if err == nil {
			added()
			r.recordLocked(entry)
			r.tellFeedsLocked(s)
		}
		return err
	})
}

// holdSpool keeps the spool from being trimmed, and feeds from merging or ending.
func (r *Registry) holdSpool(ctx context.Context) (unlock func(), err error) {
	if err := r.moving.Acquire(ctx, 1); err != nil {
		return nil, context.Cause(ctx)
	}
	r.trimMu.RLock()
	return func() {
		r.trimMu.RUnlock()
		r.moving.Release(1)
	}, nil
}

// Rewind moves an inactive slot back to a point of the spool.
func (r *Registry) Rewind(ctx context.Context, actor audit.Actor, name protocol.SlotName, to admin.Point) (err error) {
	var pos protocol.LSN
	info, found := r.Find(name)
	switch {
	case !found:
		return NotInRelay(name)
	case info.Logical == nil:
		pos, err = r.walPosition(to)
	case info.Invalidated:
		err = invalidated(name)
	default:
		var span Span
		if span, err = info.Queue.Span(); err == nil {
			pos, err = feedPosition(ctx, info.Queue.Locate, span.Start, span.End, to)
		}
		if protocol.CodeOf(err) == protocol.InvalidParameterValue {
			err = protocol.Describe(err).WithHint("That goes back spool.retain, or to the last change of the slot's publications or options. " +
				"If walrelay feed list shows an older feed, walrelay slot create --at can use it.")
		}
	}
	if err != nil {
		return err
	}
	unlock, err := r.holdSpool(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	check := func(s *slot) error { return r.checkRewind(s, info, pos) }
	if err := r.editIdle(nil, name, check); err != nil {
		return hintStop(err)
	}
	// The gate first, or after a crash what was let through once would be again.
	if info.Logical != nil {
		err := info.Queue.Edit(actor, func(d *gates.Draft) error {
			if d.Gate = d.Rewind(); d.Delivery.Passed == 0 {
				d.Delivery = feedback.Delivery{}
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return hintStop(r.editIdle(nil, name, func(s *slot) error {
		if err := check(s); err != nil {
			return err
		}
		r.recordLocked(actor.Entry(name, audit.Rewind, "rewound the slot from %s to %s", max(s.Flushed, s.Replayed), pos))
		if s.Flushed, s.Replayed = pos, 0; s.Logical != nil {
			r.rerouteLocked(s, func(next *spool.Subscription) {
				if next.Restored, next.Rewound = 0, pos; next.Fork.Set() {
					// The operator vouches for the consumer, whose own position is still checked.
					next.Fork = feedback.Fork{Cut: next.Fork.Cut, Cleared: next.Fork.Cleared, Stale: next.Fork.Stale}
				}
			})
		}
		return nil
	}))
}

func (r *Registry) checkRewind(s *slot, before Info, pos protocol.LSN) error {
	reached := max(s.Flushed, s.Replayed)
	if s.Logical != nil {
		delivery, _ := r.gateOf(s.Slot).Progress()
		reached = delivery.Applied(reached)
	}
	switch {
	case (s.Logical == nil) != (before.Logical == nil) || s.Logical != nil && s.Logical.Gate != before.Logical.Gate:
		return NotInRelay(s.Name)
	case s.Phase != spool.SlotOwned:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q is moving from or to the upstream", s.Name)
	case pos > reached && reached != 0:
		return protocol.Errorf(protocol.InvalidParameterValue, "cannot rewind replication slot %q to %s: it is only at %s", s.Name, pos, reached).
			WithHint("To move it forward, use pg_replication_slot_advance.")
	}
	moved := s.Slot
	moved.Flushed = pos
	return r.checkSpooled(moved)
}

func hintStop(err error) error {
	if protocol.CodeOf(err) == protocol.ObjectInUse {
		return protocol.Describe(err).WithHint("Stop its consumer first; for a subscription, with ALTER SUBSCRIPTION ... DISABLE.")
	}
	return err
}

// checkSpooled makes sure that the spool has all from a slot's position on.
func (r *Registry) checkSpooled(s spool.Slot) error {
	if s.Logical == nil {
		if !r.Config.Upstream.Physical {
			return ErrNotPhysical
		}
		if view := r.Spool.WAL().View(); s.Flushed < view.Start() {
			return outsideSpool(admin.Point{LSN: s.Flushed}, view.Start(), view.End(), time.Time{})
		}
		return nil
	}
	for pos := s.Flushed; pos != protocol.MaxLSN; {
		leg := s.Logical.At(pos)
		feed := r.Feeds.Get(leg.Feed)
		if feed == nil || leg.Until == protocol.MaxLSN && feed.Record().Phase != spool.FeedReceiving && feed.Record().Salvage == nil {
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the feed %q has ended", r.Dialer.FeedSlot(leg.Feed)).
				WithHint("Run walrelay feed list.")
		}
		if start, end := feed.Range(); pos < start {
			return outsideSpool(admin.Point{LSN: pos}, start, end, time.Time{})
		}
		pos = leg.Until
	}
	return nil
}
