package place

import (
	"context"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Rewind moves an inactive slot back to a point of the spool.
func (p *Placer) Rewind(ctx context.Context, actor audit.Actor, name protocol.SlotName, to admin.Point) error {
	unlock, err := p.Slots.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	var pins feeds.Pins
	defer pins.Release()
	if _, err := p.Slots.PinFeeds(ctx, &pins, name); err != nil {
		return err
	}
	info, found := p.Slots.Find(name)
	if !found {
		return slots.NotInRelay(name)
	}
	var past feedback.Route
	if info.Fed() {
		if past, err = p.pinPast(ctx, &pins, info.Logical.Route); err != nil {
			return err
		}
	}
	pos, err := p.rewindPosition(ctx, info, to)
	if err != nil {
		return err
	}
	if info.Logical != nil {
		// The gate is rewound before the slot. In the other order, a crash in between would leave a gate that lets through
		// again what it has let through once.
		err := p.Slots.Update(ctx, commit.Local, func(tx *slots.Tx) error { return checkRewind(tx, name, past, pos) })
		if err == nil {
			err = info.Queue.EditLocally(actor, rewindGate)
		}
		if err != nil {
			return err
		}
	}
	return p.Slots.Update(ctx, commit.Mirrored, func(tx *slots.Tx) error {
		if err := checkRewind(tx, name, past, pos); err != nil {
			return err
		}
		d := tx.Slot(name)
		tx.Audit(actor.Entry(name, audit.Rewind, "rewound the slot from %s to %s", max(d.Flushed, d.Replayed), pos))
		d.Flushed, d.Replayed = pos, 0
		if d.Logical != nil {
			d.Reroute(func(next *catalog.Subscription) { rewindSubscription(next, past, pos) })
		}
		return nil
	})
}

func (p *Placer) rewindPosition(ctx context.Context, info slots.Info, to admin.Point) (protocol.LSN, error) {
	if info.Logical == nil {
		return p.walPosition(to)
	}
	span, err := info.Queue.Span()
	if err != nil {
		return 0, err
	}
	pos, err := feedPosition(ctx, info.Queue.Locate, span.Start, span.End, to)
	if protocol.CodeOf(err) == protocol.InvalidParameterValue {
		err = protocol.Describe(err).WithHint("That goes back spool.retain, or to the last change of the slot's " +
			"publications or options. If walrelay feed list shows an older feed, walrelay slot create --at can use it.")
	}
	return pos, err
}

func rewindGate(d *gates.Draft) error {
	d.Gate = d.Rewind()
	if d.Delivery.Passed == 0 {
		d.Delivery = feedback.Delivery{}
	}
	return nil
}

func rewindSubscription(s *catalog.Subscription, past feedback.Route, pos protocol.LSN) {
	s.Route = past.From(pos)
	s.Restored, s.Rewound = 0, pos
	// By rewinding, the operator vouches for the consumer. The position that the consumer asks for is still checked.
	if s.Fork.Set() {
		s.Fork = feedback.Fork{Cut: s.Fork.Cut, Cleared: s.Fork.Cleared, Stale: s.Fork.Stale}
	}
}

// checkRewind refuses to rewind a slot that is in use or moving, or to a position that is ahead of the slot or no
// longer in the spool. past is a logical slot's route, as far back as it reaches.
func checkRewind(tx *slots.Tx, name protocol.SlotName, past feedback.Route, pos protocol.LSN) error {
	d := tx.Slot(name)
	if err := d.CheckIdle(nil); protocol.CodeOf(err) == protocol.ObjectInUse {
		return protocol.Describe(err).
			WithHint("Stop its consumer first; for a subscription, with ALTER SUBSCRIPTION ... DISABLE.")
	} else if err != nil {
		return err
	}
	reached := max(d.Flushed, d.Replayed)
	if d.Logical != nil {
		delivery, _ := d.Gate().Progress()
		reached = delivery.Applied(reached)
	}
	switch {
	case d.Phase != feedback.SlotOwned:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"replication slot %q is moving from or to the upstream", name)
	case pos > reached && reached != 0:
		return protocol.Errorf(protocol.InvalidParameterValue,
			"cannot rewind replication slot %q to %s: it is only at %s", name, pos, reached).
			WithHint("To move it forward, use pg_replication_slot_advance.")
	}
	rewound := d.Slot
	rewound.Flushed = pos
	if d.Logical != nil {
		rewound.Logical = new(*d.Logical)
		rewound.Logical.Route = past
	}
	return tx.CheckSpooled(rewound)
}
