package slots

import (
	"cmp"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/spool/catalog"
)

// A dropped slot is remembered for spool.retain, with its gate. It keeps its part of the
// spool as spool.retain does: until there is no room. It claims nothing of the upstream.

// Dropper is who drops a slot.
type Dropper struct {
	// Client is nil for an operator.
	Client *Client
	Actor  audit.Actor
	// Purge says that the slot is not to be remembered.
	Purge bool
}

// Dropper returns the client as one who drops a slot.
func (c *Client) Dropper() Dropper { return Dropper{Client: c, Actor: c.Actor()} }

// InUseError refuses to use, change or drop a slot that a client is using.
type InUseError struct {
	error
	// Idle is closed once that may have changed.
	Idle <-chan struct{}
}

func (e InUseError) Unwrap() error { return e.error }

// Drop drops the slot, or its tombstone. One that is in mid-move becomes a tombstone until its namesake is gone too.
func (d *Draft) Drop(by Dropper) error {
	if user := d.entry.user(by.Client); user != nil {
		return InUseError{error: active(d.Name, user), Idle: d.entry.idle.Next()}
	}
	if d.owner != nil || d.Phase.Tombstone() {
		return d.Step(feedback.SlotDrop)
	}
	if d.Resyncing && d.Phase == feedback.SlotOwned && d.Namesake.Position != 0 { // A revival may have left a namesake.
		if err := d.Step(feedback.SlotFollow); err != nil {
			return err
		}
	}
	d.forgetCopier()
	if d.Logical != nil { // A dropped slot keeps only the feed of its present route going.
		d.Reroute(func(next *catalog.Subscription) { next.Spares = nil })
	}
	if by.Purge || d.Flushed == 0 || d.tx.table.config.Load().Spool.Retain == 0 {
		d.tx.Audit(by.Actor.Entry(d.Name, audit.Drop, "dropped the slot for good"))
	} else {
		d.remember()
		d.tx.Audit(by.Actor.Entry(d.Name, audit.Drop, "dropped the slot at %s", max(d.Flushed, d.Replayed)))
	}
	return d.Step(feedback.SlotDrop)
}

// remember keeps the slot so that it can be restored. At the limit, the one that was dropped first makes room.
func (d *Draft) remember() {
	tx := d.tx
	if len(tx.table.dropped) >= maxSlots {
		byTime := func(a, b catalog.DroppedSlot) int { return a.DroppedAt.Compare(b.DroppedAt) }
		tx.ForgetDropped(slices.MinFunc(tx.Dropped(), byTime))
	}
	s := catalog.DroppedSlot{Slot: d.Slot, DroppedAt: tx.now()}
	s.Namesake, s.Horizon, s.Parking = feedback.Namesake{}, protocol.Horizon{}, feedback.Parking{}
	tx.PutDropped(s)
}

func (t *Table) droppedLocked() (all []catalog.DroppedSlot) {
	for _, s := range t.dropped {
		all = append(all, *s)
	}
	slices.SortFunc(all, func(a, b catalog.DroppedSlot) int { return cmp.Compare(a.ID(), b.ID()) })
	return all
}

// Dropped returns the dropped slots that are remembered, by name and then oldest first.
func (t *Table) Dropped() []catalog.DroppedSlot {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.droppedLocked()
}

// GivenUp returns the audit entry by which the relay gave up a dropped slot of that name. found is false if there is
// none, or if another slot of that name was dropped since.
func (t *Table) GivenUp(name protocol.SlotName) (entry catalog.AuditEntry, found bool, err error) {
	entry, err = t.options.Catalog.LastAudit(func(e catalog.AuditEntry) bool {
		return e.Slot == name && (audit.Action(e.Action) == audit.GiveUp || audit.Action(e.Action) == audit.Drop)
	})
	return entry, audit.Action(entry.Action) == audit.GiveUp, err
}

// ForgetAt returns when a dropped slot is forgotten.
func (t *Table) ForgetAt(s catalog.DroppedSlot) time.Time {
	return clock.Past(s.DroppedAt).Add(t.config.Load().Spool.Retain)
}

// CheckSpooled makes sure that the spool has all that a slot would need from its position on, and is going to keep
// that.
func (tx *Tx) CheckSpooled(s catalog.Slot) error {
	options := tx.table.options
	if s.Logical == nil {
		if !options.Config.Upstream.Physical {
			return ErrNotPhysical
		}
		if start := tx.Start(0); s.Flushed < start {
			return OutsideSpool(admin.Point{LSN: s.Flushed}, start, options.WAL.View().End(), time.Time{})
		}
		return nil
	}
	for pos := s.Flushed; pos != protocol.MaxLSN; pos = s.Logical.At(pos).Until {
		leg := s.Logical.At(pos)
		feed := options.Feeds.Share(leg.Ref())
		if feed == nil || leg.Until == protocol.MaxLSN && !goesOn(feed.Record()) ||
			leg.Until > feed.Entry().End() && !feed.Entry().Held {
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"the feed %q has ended", options.Names.FeedSlot(leg.Feed)).WithHint("Run walrelay feed list.")
		}
		if start := tx.StartOf(leg.Ref()); min(pos, cmp.Or(leg.From, pos)) < start {
			_, end := feed.Range()
			return OutsideSpool(admin.Point{LSN: pos}, start, end, time.Time{})
		}
	}
	return nil
}

// goesOn reports whether a route can end in a feed.
func goesOn(feed catalog.Feed) bool {
	return feed.Phase == feedback.FeedReceiving || feed.Salvage != nil
}
