package slots

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/spool"
)

// A dropped slot is remembered for spool.retain, with its gate. It keeps its part of the
// spool as spool.retain does: until there is no room. It claims nothing of the upstream.

// rememberLocked keeps a slot that is being dropped, and reports whether that can be of any use.
func (r *Registry) rememberLocked(s spool.Slot) bool {
	if s.Flushed == 0 || r.reloaded.Load().Spool.Retain == 0 {
		return false
	}
	if len(r.dropped) >= maxSlots {
		r.setDroppedLocked(slices.MinFunc(r.droppedLocked(), byTime).ID(), nil)
	}
	s.Phase, s.Twin, s.Horizon = spool.SlotOwned, spool.Twin{}, protocol.Horizon{}
	dropped := &spool.DroppedSlot{Slot: s, DroppedAt: time.Now()}
	r.setDroppedLocked(dropped.ID(), dropped)
	return true
}

func byTime(a, b spool.DroppedSlot) int { return a.DroppedAt.Compare(b.DroppedAt) }

// setDroppedLocked replaces a dropped slot, or with nil forgets it. The next store has that.
func (r *Registry) setDroppedLocked(id spool.DropID, s *spool.DroppedSlot) {
	if r.dropped[id] = s; s == nil {
		delete(r.dropped, id)
	}
	if r.unstored.Dropped == nil {
		r.unstored.Dropped = map[spool.DropID]*spool.DroppedSlot{}
	}
	r.unstored.Dropped[id] = s
}

// droppedNamed returns the dropped slots of a name, oldest first.
func (r *Registry) droppedNamed(name protocol.SlotName) []spool.DroppedSlot {
	return slices.DeleteFunc(r.Dropped(), func(s spool.DroppedSlot) bool { return s.Name != name })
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
	return slices.SortedFunc(slices.Values(r.droppedLocked()), func(a, b spool.DroppedSlot) int { return cmp.Compare(a.ID(), b.ID()) })
}

// ForgetAt returns when a dropped slot is forgotten.
func (r *Registry) ForgetAt(s spool.DroppedSlot) time.Time {
	return clock.Past(s.DroppedAt).Add(r.reloaded.Load().Spool.Retain)
}

func (r *Registry) forgetDropped(which func(spool.DroppedSlot) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for id, s := range r.dropped {
		if which(*s) {
			r.setDroppedLocked(id, nil)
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

// linger keeps the feeds of a name's dropped slots for as long as those are remembered.
func (r *Registry) linger(name protocol.SlotName) (err error) {
	for _, s := range r.droppedNamed(name) {
		if s.Logical == nil {
			continue
		}
		feed := r.Feeds.Get(s.Logical.Feed)
		if feed == nil {
			continue
		}
		// A deadline from the catalog is set again as well, so that it goes by the monotonic clock.
		if kept, until := feed.Record().KeepUntil, r.ForgetAt(s); kept.Before(until) || !clock.Steady(kept) {
			err = errors.Join(err, feed.KeepUntil(until.Add(max(0, kept.Sub(until)))))
		}
	}
	return err
}

// Forget gives up the dropped slots of a name now, and reports whether there was one.
func (r *Registry) Forget(actor audit.Actor, name protocol.SlotName) (found bool, err error) {
	all := r.droppedNamed(name)
	return len(all) > 0, r.change(func() error {
		for _, s := range all {
			r.setDroppedLocked(s.ID(), nil)
			r.recordLocked(actor.Entry(name, audit.Drop, "gave up for good the slot that was dropped at %s", max(s.Flushed, s.Replayed)))
		}
		return nil
	})
}

// Restore brings a dropped slot back where it stood, with its gate. If there are several of
// that name, at must be the position of one.
func (r *Registry) Restore(ctx context.Context, actor audit.Actor, name protocol.SlotName, at protocol.LSN) error {
	var positions []string
	all := slices.DeleteFunc(r.droppedNamed(name), func(s spool.DroppedSlot) bool { return at != 0 && at != max(s.Flushed, s.Replayed) })
	for _, s := range all {
		positions = append(positions, fmt.Sprintf("%s, on %s", max(s.Flushed, s.Replayed), admin.Point{Time: s.DroppedAt}))
	}
	if len(all) == 0 {
		return neverDropped(name)
	}
	if len(all) > 1 && at == 0 {
		return protocol.Errorf(protocol.InvalidParameterValue, "%d slots named %q were dropped", len(all), name).
			WithDetail("They stood at %s.", strings.Join(positions[max(0, len(all)-10):], "; and at ")).WithHint("Choose one with --at LSN.")
	}
	id := all[len(all)-1].ID()
	return r.createInPast(ctx, name, func() (spool.Slot, spool.AuditEntry, error) {
		dropped := r.dropped[id]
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
	}, func() { r.setDroppedLocked(id, nil) })
}

func neverDropped(name protocol.SlotName) error {
	return protocol.Errorf(protocol.UndefinedObject, "the relay remembers no dropped slot %q", name).
		WithDetail("It remembers a slot of its own for spool.retain after the drop, unless its feed ends first.").
		WithHint("Run walrelay slot list --dropped. If the spool still has the changes, walrelay slot create --at makes a slot in the past.")
}
