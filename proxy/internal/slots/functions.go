package slots

import (
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/spool"
)

// editIdle changes a slot that no other client is using.
func (r *Registry) editIdle(client *Client, name protocol.SlotName, change func(*slot) error) error {
	if r.Dialer.Owns(name) {
		return ownSlot(name)
	}
	return r.change(func() error {
		switch s := r.slots[name]; {
		case s == nil || s.Phase.Mark():
			return ErrNotHere
		case s.user(client) != nil:
			return active(name, s.user(client))
		case s.Invalidated:
			return invalidated(name)
		default:
			return change(s)
		}
	})
}

// Alter runs ALTER_REPLICATION_SLOT, or returns ErrNotHere.
func (r *Registry) Alter(client *Client, command protocol.AlterSlot) error {
	return r.editIdle(client, command.Name, func(s *slot) error {
		if s.Logical == nil {
			return protocol.Errorf(protocol.FeatureNotSupported, "cannot use ALTER_REPLICATION_SLOT with a physical replication slot")
		}
		failover := s.Logical.Failover
		for _, option := range command.Options {
			on, err := option.Boolean()
			switch {
			case err != nil:
				return err
			case option.Name == "failover":
				failover = on
			case option.Name != "two_phase":
				return protocol.Errorf(protocol.InternalError, "unrecognized option: %s", option.Name)
			case on:
				return protocol.Errorf(protocol.FeatureNotSupported, "a slot in the relay cannot be two-phase").
					WithHint("Put it back on the upstream with walrelay slot release.")
			}
		}
		r.rerouteLocked(s, func(next *spool.Subscription) { next.Failover = failover })
		return nil
	})
}

// Advance moves a slot forward, or returns ErrNotHere.
func (r *Registry) Advance(client *Client, name protocol.SlotName, to protocol.LSN) error {
	return r.editIdle(client, name, func(s *slot) error {
		switch {
		case s.Flushed == 0:
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q cannot be advanced", name).
				WithDetail("This slot has never previously reserved WAL, or it has been invalidated.")
		case to < s.Flushed:
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "cannot advance replication slot to %s, minimum is %s", to, s.Flushed)
		}
		if s.Logical != nil {
			if err := r.admitAdvanceLocked(client, s, to); err != nil {
				return err
			}
		}
		s.Flushed, s.Replayed = to, 0
		r.tellFeedsLocked(s)
		return nil
	})
}

// admitAdvanceLocked refuses to advance a logical slot, or else audits an advance that passes its gate.
func (r *Registry) admitAdvanceLocked(client *Client, s *slot, to protocol.LSN) error {
	info := r.infoLocked(s)
	passesGate, gate := to > s.Flushed && info.Gated(), info.Queue.State()
	switch {
	case passesGate && (gate.Paused || gate.Hold.Position != 0 && gate.Hold.Position < to || gate.Stop.Set() && gate.Stop.Position < to):
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "cannot advance replication slot %q past its pause, hold or stop point", s.Name).
			WithHint("Run walrelay slot resume first.")
	// The release may have read the position that it gives to the upstream's slot.
	case s.Phase == spool.SlotReleasing && s.Twin.Position != 0 && waitingFor(s.Slot) == "":
		return protocol.Errorf(protocol.ObjectInUse, "replication slot %q is being handed over to the upstream", s.Name).
			WithHint("Advance it once walrelay slot release has returned.")
	case passesGate:
		r.recordLocked(client.actor().Entry(s.Name, audit.Advance, "advanced the slot from %s to %s, past all that lay between", s.Flushed, to))
	}
	return nil
}

// Copy is what the SQL functions that copy a slot are asked.
type Copy struct {
	From, To protocol.SlotName
	Logical  bool
	// Temporary is nil to go by the source, and Plugin empty.
	Temporary *bool
	Plugin    string
}

// Copy makes a slot at another's position, or returns ErrNotHere.
func (r *Registry) Copy(client *Client, c Copy) error {
	if err := c.To.Validate(); err != nil {
		return err
	}
	if err := r.CheckNewName(c.To); err != nil {
		return err
	}
	if err := r.forgetMark(c.To); err != nil {
		return err
	}
	r.trimMu.RLock()
	defer r.trimMu.RUnlock()
	return r.change(func() error {
		source := r.slots[c.From]
		switch {
		case source == nil || source.Phase.Mark():
			return ErrNotHere
		case c.Logical != (source.Logical != nil):
			return protocol.Errorf(protocol.FeatureNotSupported, "cannot copy replication slot %q as a slot of the other type", c.From)
		case source.Flushed == 0:
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "cannot copy a replication slot that doesn't reserve WAL")
		case c.Plugin != "" && c.Plugin != "pgoutput":
			return protocol.Errorf(protocol.FeatureNotSupported, "a copy of a slot in the relay cannot have another output plugin")
		}
		if err := r.checkCopyLocked(source); err != nil {
			return err
		}
		s := &slot{Slot: spool.Slot{
			Name: c.To, Phase: spool.SlotOwned, Logical: source.Logical, Flushed: source.Flushed, Horizon: source.Horizon, InactiveSince: time.Now(),
		}}
		if c.Temporary == nil && source.owner != nil || c.Temporary != nil && *c.Temporary {
			s.owner = client
		}
		if c.Logical {
			r.rerouteLocked(s, func(next *spool.Subscription) {
				next.Failover, next.Gate, next.Restored, next.Rewound = false, spool.NewGateID(), 0, 0
			})
		}
		return r.addLocked(s)
	})
}

// checkCopyLocked refuses to copy a physical slot whose WAL or xmin only its original on the upstream
// holds, since the copy would have no such original. A logical slot's feeds have all that it needs.
func (r *Registry) checkCopyLocked(source *slot) error {
	const hint = "Let its consumer stream through the relay until walrelay slot list shows the slot as owned, or copy the slot on the upstream."
	switch start := r.Spool.WAL().View().Start(); {
	case source.Logical != nil:
	case source.Flushed < start:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "cannot copy replication slot %q: its WAL is not in the spool", source.Name).
			WithDetail("The slot is at %s, and the spool starts at %s.", source.Flushed, start).WithHint(hint)
	case source.Phase == spool.SlotTakingOver && !r.protectedLocked(source):
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "cannot copy replication slot %q while it is being taken over", source.Name).
			WithDetail("Its consumer has not told the relay its xmin.").WithHint(hint)
	}
	return nil
}
