package feedback

import (
	"cmp"
	"maps"
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// WaitFor names the physical slots of the standbys that may be promoted.
type WaitFor struct {
	Slots []protocol.SlotName
	// Any is how many of the standbys are enough. Zero means all of them.
	Any int
}

// Guard is the state of the failover guard: how far the standbys that may be promoted have flushed the WAL. It is
// immutable.
type Guard struct {
	// History is the timeline history that the positions lie on. It is nil before first contact with the upstream.
	History protocol.History `json:"history"`
	// Flushed has each standby's position, by its slot. It only grows within a history, since a standby that restarts
	// reports less than it has.
	Flushed map[protocol.SlotName]protocol.LSN `json:"flushed,omitempty"`
	// Exempt is the slot that the present primary had when it was a standby. The guard does not wait for it.
	Exempt protocol.SlotName `json:"exempt,omitzero"`
}

// Awaited returns the slots of the standbys that are each sure to have all that the guard has let through.
func (g Guard) Awaited(w WaitFor) []protocol.SlotName {
	slots := slices.DeleteFunc(slices.Clone(w.Slots), func(name protocol.SlotName) bool { return name == g.Exempt })
	if w.Any != 0 && w.Any < len(slots) {
		return nil
	}
	return slots
}

// Report takes in a standby's flush position on a timeline. A report on the Exempt slot ends the exemption, since a
// slot that is in use is not the primary's.
func (g Guard) Report(
	slot protocol.SlotName, timeline protocol.TimelineID, flushed protocol.LSN,
) (next Guard, changed bool) {
	if g.History == nil || g.History.Tip() != timeline || flushed <= g.Flushed[slot] {
		return g, false
	}
	positions := map[protocol.SlotName]protocol.LSN{}
	maps.Copy(positions, g.Flushed)
	positions[slot] = flushed
	g.Flushed = positions
	if g.Exempt == slot {
		g.Exempt = ""
	}
	return g, true
}

// Follow returns the guard after a promotion. history is that of the new primary, and promoted is the slot that it had
// as a standby. No position stays past the fork.
func (g Guard) Follow(history protocol.History, promoted protocol.SlotName) Guard {
	next := Guard{History: history, Exempt: promoted, Flushed: map[protocol.SlotName]protocol.LSN{}}
	for slot, flushed := range g.Flushed {
		next.Flushed[slot] = min(flushed, g.History.Fork(history))
	}
	return next
}

// Safe returns the position up to which enough standbys have flushed, and the slot of the standby that limits it. With
// no standby to wait for, the position is MaxLSN.
func (g Guard) Safe(w WaitFor) (safe protocol.LSN, holder protocol.SlotName) {
	slots := slices.DeleteFunc(slices.Clone(w.Slots), func(slot protocol.SlotName) bool { return slot == g.Exempt })
	if len(slots) == 0 {
		return protocol.MaxLSN, ""
	}
	slices.SortStableFunc(slots, func(a, b protocol.SlotName) int { return cmp.Compare(g.Flushed[b], g.Flushed[a]) })
	holder = slots[min(cmp.Or(w.Any, len(slots)), len(slots))-1]
	return g.Flushed[holder], holder
}

// Shared returns the position up to which a feed with the given history has the same WAL as the guard's history. What
// the feed has beyond that is of an abandoned timeline, whether or not any standby is waited for.
func (g Guard) Shared(feed protocol.History) protocol.LSN {
	if g.History == nil {
		return protocol.MaxLSN
	}
	return g.History.Fork(feed)
}
