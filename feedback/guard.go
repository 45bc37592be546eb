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
	// Any is how many of them are enough. Zero is all.
	Any int
}

// Guard is how far those standbys have come. It is immutable.
type Guard struct {
	// History is the one that the positions lie on. It is nil before first contact.
	History protocol.History `json:"history"`
	// Flushed only grows within a history: a standby that restarts reports less than it has.
	Flushed map[protocol.SlotName]protocol.LSN `json:"flushed,omitempty"`
	// Exempt is the primary's own slot, from when it was a standby.
	Exempt protocol.SlotName `json:"exempt,omitzero"`
}

// Report takes in a standby's position on a timeline. A slot that is in use is not the primary's.
func (g Guard) Report(slot protocol.SlotName, timeline protocol.TimelineID, flushed protocol.LSN) (next Guard, changed bool) {
	if g.History == nil || g.History.Tip() != timeline || flushed <= g.Flushed[slot] {
		return g, false
	}
	positions := map[protocol.SlotName]protocol.LSN{}
	maps.Copy(positions, g.Flushed)
	if positions[slot], g.Flushed = flushed, positions; g.Exempt == slot {
		g.Exempt = ""
	}
	return g, true
}

// Follow moves to the history of a server that was promoted, and had that slot.
func (g Guard) Follow(history protocol.History, promoted protocol.SlotName) Guard {
	next := Guard{History: history, Exempt: promoted, Flushed: map[protocol.SlotName]protocol.LSN{}}
	for slot, flushed := range g.Flushed {
		next.Flushed[slot] = min(flushed, g.History.Fork(history))
	}
	return next
}

// Safe returns the position up to which enough standbys have flushed, and the one that
// it waits for. With none to wait for that is MaxLSN.
func (g Guard) Safe(w WaitFor) (safe protocol.LSN, holder protocol.SlotName) {
	slots := slices.DeleteFunc(slices.Clone(w.Slots), func(slot protocol.SlotName) bool { return slot == g.Exempt })
	if len(slots) == 0 {
		return protocol.MaxLSN, ""
	}
	slices.SortStableFunc(slots, func(a, b protocol.SlotName) int { return cmp.Compare(g.Flushed[b], g.Flushed[a]) })
	holder = slots[min(cmp.Or(w.Any, len(slots)), len(slots))-1]
	return g.Flushed[holder], holder
}

// Shared returns how far a feed of that history has the same WAL as the guard's positions.
// What it has beyond that is of an abandoned timeline, whether or not any standby is waited for.
func (g Guard) Shared(feed protocol.History) protocol.LSN {
	if g.History == nil {
		return protocol.MaxLSN
	}
	return g.History.Fork(feed)
}
