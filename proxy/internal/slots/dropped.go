package slots

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/spool"
)

// A dropped slot is remembered for spool.retain, with its gate. It keeps its part of the
// spool as spool.retain does: until there is no room. It claims nothing of the upstream.

// rememberLocked keeps a slot that is being dropped, if it can be of any use.
func (r *Registry) rememberLocked(s spool.Slot) {
	if s.Flushed == 0 || r.Config.Spool.Retain == 0 {
		return
	}
	if len(r.dropped) >= maxSlots {
		r.setDroppedLocked(slices.MinFunc(r.droppedLocked(), func(a, b spool.DroppedSlot) int { return a.DroppedAt.Compare(b.DroppedAt) }).Name, nil)
	}
	s.Phase, s.Twin, s.Horizon = spool.SlotOwned, spool.Twin{}, protocol.Horizon{}
	r.setDroppedLocked(s.Name, &spool.DroppedSlot{Slot: s, DroppedAt: time.Now()})
}

// setDroppedLocked replaces a dropped slot, or with nil forgets it. The next store has that.
func (r *Registry) setDroppedLocked(name protocol.SlotName, s *spool.DroppedSlot) {
	if r.dropped[name] == s {
		return
	}
	if r.dropped[name] = s; s == nil {
		delete(r.dropped, name)
	}
	if r.unstored.Dropped == nil {
		r.unstored.Dropped = map[protocol.SlotName]*spool.DroppedSlot{}
	}
	r.unstored.Dropped[name] = s
}

func (r *Registry) droppedLocked() (slots []spool.DroppedSlot) {
	for _, s := range r.dropped {
		slots = append(slots, *s)
	}
	return slots
}

// Dropped returns the slots that are remembered, by name.
func (r *Registry) Dropped() []spool.DroppedSlot {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.SortedFunc(slices.Values(r.droppedLocked()), func(a, b spool.DroppedSlot) int { return cmp.Compare(a.Name, b.Name) })
}

// ForgetAt returns when a dropped slot is forgotten.
func (r *Registry) ForgetAt(s spool.DroppedSlot) time.Time {
	return s.DroppedAt.Add(r.Config.Spool.Retain)
}

func (r *Registry) forgetDropped(which func(spool.DroppedSlot) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for name, s := range r.dropped {
		if which(*s) {
			r.setDroppedLocked(name, nil)
		}
	}
}

// droppedNeedLocked returns the oldest position that dropped slots would need of a feed, or with zero of the WAL.
func (r *Registry) droppedNeedLocked(id feedback.FeedID) protocol.LSN {
	var oldest feedback.Oldest[protocol.LSN]
	for _, s := range r.dropped {
		if id == 0 && s.Logical == nil {
			oldest.Lower(s.Flushed, "")
		} else {
			oldest.Lower(needs(s.Slot, id), "")
		}
	}
	return oldest.Value
}

// linger keeps the feed of a dropped slot for as long as that is remembered.
func (r *Registry) linger(name protocol.SlotName) error {
	r.mu.Lock()
	s := r.dropped[name]
	r.mu.Unlock()
	if s == nil || s.Logical == nil {
		return nil
	}
	feed := r.Feeds.Get(s.Logical.Feed)
	if feed == nil || !feed.Record().KeepUntil.Before(r.ForgetAt(*s)) {
		return nil
	}
	return feed.KeepUntil(r.ForgetAt(*s))
}

// Forget gives up a dropped slot now, and reports whether there was one.
func (r *Registry) Forget(actor audit.Actor, name protocol.SlotName) (found bool, err error) {
	err = r.change(func() error {
		if found = r.dropped[name] != nil; found {
			r.setDroppedLocked(name, nil)
			r.recordLocked(actor.Entry(name, audit.Drop, "gave up the dropped slot for good"))
		}
		return nil
	})
	return found, err
}

// Restore brings a dropped slot back where it stood, with its gate.
func (r *Registry) Restore(ctx context.Context, actor audit.Actor, name protocol.SlotName) error {
	r.mu.Lock()
	known := r.dropped[name] != nil
	r.mu.Unlock()
	if !known {
		return neverDropped(name)
	}
	return r.createInPast(ctx, name, func() (spool.Slot, spool.AuditEntry, error) {
		dropped := r.dropped[name]
		if dropped == nil {
			return spool.Slot{}, spool.AuditEntry{}, neverDropped(name)
		}
		s := dropped.Slot
		if err := r.checkSpooled(s); err != nil {
			return s, spool.AuditEntry{}, err
		}
		if s.Logical != nil {
			next := *s.Logical
			next.Route, next.Restored = next.From(s.Flushed), max(next.Restored, s.Replayed)
			s.Logical = &next
		}
		return s, actor.Entry(name, audit.Restore, "restored the slot at %s", max(s.Flushed, s.Replayed)), nil
	}, func() { r.setDroppedLocked(name, nil) })
}

func neverDropped(name protocol.SlotName) error {
	return protocol.Errorf(protocol.UndefinedObject, "the relay remembers no dropped slot %q", name).
		WithDetail("It remembers a slot of its own for spool.retain after the drop, unless its feed ends first.").
		WithHint("Run walrelay slot list --dropped. If the spool still has the changes, walrelay slot create --at makes a slot in the past.")
}
