package slots

import (
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Draft is a slot's record within a transaction. Its fields may be set, except for Phase, which only Step changes.
type Draft struct {
	catalog.Slot

	tx    *Tx
	entry *entry
	// before is the record that was in force when the transaction began.
	before catalog.Slot
	// owner is set for a temporary slot.
	owner *Client
	// claimsNothing says that progress which comes while the draft is being stored does not count.
	claimsNothing bool
}

// Step takes the slot to the phase that an event leads to. It is the only place where a phase changes.
func (d *Draft) Step(event feedback.SlotEvent) error {
	next, possible := d.Phase.After(event)
	switch {
	case !possible && d.Phase == feedback.SlotAbsent:
		return Missing(d.Name)
	case !possible:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"replication slot %q is in the phase %q, which does not allow %q", d.Name, d.Phase, event)
	}
	d.Phase = next
	if next == feedback.SlotOwned {
		d.Namesake = feedback.Namesake{}
	}
	if next.Tombstone() {
		d.forgetClaims()
	}
	return nil
}

func (d *Draft) forgetClaims() {
	d.Namesake = d.Move().ExpectedNamesake()
	d.Flushed, d.Replayed, d.Horizon, d.claimsNothing = 0, 0, protocol.Horizon{}, true
	d.Parking, d.CopyFree = feedback.Parking{}, feedback.CopyFree{}
}

// Reroute replaces a logical slot's subscription with a changed copy.
func (d *Draft) Reroute(change func(*catalog.Subscription)) {
	next := *d.Logical
	change(&next)
	if !slices.ContainsFunc(next.Routes(), func(route feedback.Route) bool { return len(route.Legs) > 0 }) {
		next.Copied = nil
	}
	d.Logical = &next
}

// Gate returns the gate of a logical slot.
func (d *Draft) Gate() *gates.Gate { return d.tx.table.gateOf(d.Slot) }

// CheckIdle refuses a change to a slot that the relay does not serve, that is invalidated, or that
// a client other than asker is using. For a slot that the upstream may have it returns ErrNotHere.
func (d *Draft) CheckIdle(asker *Client) error {
	switch user := d.entry.user(asker); {
	case d.tx.table.options.Names.Owns(d.Name):
		return OwnSlot(d.Name)
	case d.Phase == feedback.SlotAbsent || d.Phase.Tombstone():
		return ErrNotHere
	case user != nil:
		return InUseError{error: active(d.Name, user), Idle: d.entry.idle.Next()}
	case d.Invalidated:
		return lost(d.Slot)
	case d.AwaitsFeed():
		return AwaitingFeed(d.Name)
	}
	return nil
}

// HandOver ends a release, and leaves a tombstone with the namesake. A physical stream goes on
// without the slot, and claims what it needs itself. A logical stream ends, and its next one is forwarded.
func (d *Draft) HandOver(namesake feedback.Namesake) error {
	claim := claimOf(d.Slot)
	d.forgetCopier()
	if err := d.Step(feedback.SlotHandOver); err != nil {
		return err
	}
	d.Namesake = namesake
	d.tx.then(func() {
		switch l := d.entry.lease; {
		case l == nil:
		case l.logical:
			l.client.Terminate(ErrReleased)
		default:
			claim.Slot, claim.Holder = "", l.client.String()
			l.claim, l.slot, d.entry.lease = claim, nil, nil
		}
		d.entry.idle.Fire()
	})
	return nil
}

// publishLocked puts the draft in force. Its consumer may have made progress while it was being stored.
// That is kept, in each field that the transaction has left alone.
func (d *Draft) publishLocked(t *Table) {
	e, next := d.entry, d.Slot
	if d.before.Phase != feedback.SlotAbsent && t.slots[d.Name] != e {
		return // It was temporary, and its owner has left.
	}
	if !d.claimsNothing {
		next.Flushed = unlessChanged(d.before.Flushed, next.Flushed, e.Flushed)
		next.Replayed = unlessChanged(d.before.Replayed, next.Replayed, e.Replayed)
		next.Horizon = unlessChanged(d.before.Horizon, next.Horizon, e.Horizon)
	}
	next.PastFork = unlessChanged(d.before.PastFork, next.PastFork, e.PastFork)
	next.InactiveSince = unlessChanged(d.before.InactiveSince, next.InactiveSince, e.InactiveSince)
	if next.Phase != e.Phase {
		e.note = ""
	}
	if next.Logical != e.Logical && e.lease != nil {
		e.lease.rerouted.Raise()
	}
	t.tellFeeds(e.Slot)
	t.tellFeeds(next)
	e.Slot, e.owner = next, d.owner
	if next.Phase == feedback.SlotAbsent {
		delete(t.slots, d.Name)
		e.idle.Fire()
	} else {
		t.slots[d.Name] = e
	}
}

// unlessChanged returns a field's live value, unless the draft's differs from the one that it began with.
func unlessChanged[T comparable](before, drafted, live T) T {
	if drafted != before {
		return drafted
	}
	return live
}
