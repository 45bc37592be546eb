package feedback

import "github.com/walrelay/walrelay/protocol"

// SlotPhase is a state in a slot's life cycle. It says where the slot lives: in the relay, on the upstream, or both.
type SlotPhase string

const (
	// SlotAbsent is the phase of a name that the relay has no record of.
	SlotAbsent SlotPhase = ""
	// SlotOwned is a slot that only the relay has.
	SlotOwned SlotPhase = "owned"
	// SlotTakingOver is a slot whose original is still on the upstream.
	SlotTakingOver SlotPhase = "taking_over"
	// SlotReleasing is a slot that is being put back on the upstream.
	SlotReleasing SlotPhase = "releasing"

	// SlotUpstream is the tombstone of a slot that stays on the upstream: one that was created there through the relay,
	// or whose stream the relay has tunnelled.
	SlotUpstream SlotPhase = "upstream"
	// SlotReleased is the tombstone of a slot that went back to the upstream. It keeps the slot from being
	// taken over again until the namesake has moved, which shows that the consumer has left the relay.
	SlotReleased SlotPhase = "released"
	// SlotForwarded is SlotReleased while the relay forwards the consumer's stream to the namesake.
	// The namesake then moves although the consumer has not left.
	SlotForwarded SlotPhase = "forwarded"
	// SlotDropping is the tombstone of a slot that was dropped in mid-move, until its namesake is dropped too.
	SlotDropping SlotPhase = "dropping"
)

// Tombstone reports whether a record in this phase only remembers a slot. The relay does not serve such a slot, and
// keeps nothing for it.
func (p SlotPhase) Tombstone() bool {
	return p == SlotUpstream || p == SlotReleased || p == SlotForwarded || p == SlotDropping
}

// SlotEvent is what takes a slot from one phase to another.
type SlotEvent string

// The events of a slot's life. The table of transitions says where each leads.
const (
	SlotCreate         SlotEvent = "create"
	SlotCreateUpstream SlotEvent = "create-upstream"
	SlotTakeOver       SlotEvent = "take-over"
	SlotNamesakeGone   SlotEvent = "namesake-gone"
	SlotFollow         SlotEvent = "follow"
	SlotEvict          SlotEvent = "evict"
	SlotRelease        SlotEvent = "release"
	SlotAbandon        SlotEvent = "abandon"
	SlotHandOver       SlotEvent = "hand-over"
	SlotForward        SlotEvent = "forward"
	SlotSettle         SlotEvent = "settle"
	SlotDrop           SlotEvent = "drop"
	SlotForget         SlotEvent = "forget"
)

// slotTransitions has every change of phase that a slot can make.
var slotTransitions = map[SlotPhase]map[SlotEvent]SlotPhase{
	SlotAbsent: {
		SlotCreate:         SlotOwned,
		SlotCreateUpstream: SlotUpstream,
		SlotTakeOver:       SlotTakingOver,
	},
	SlotUpstream: {
		SlotTakeOver:     SlotTakingOver,
		SlotNamesakeGone: SlotAbsent,
		SlotDrop:         SlotAbsent,
		SlotForget:       SlotAbsent,
	},
	SlotTakingOver: {
		SlotNamesakeGone: SlotOwned,
		SlotEvict:        SlotForwarded, // The original has all that the consumer needs.
		SlotRelease:      SlotReleasing,
		SlotDrop:         SlotDropping,
	},
	SlotOwned: {
		SlotFollow:  SlotTakingOver, // The upstream waits for a slot of this name, so it gets one.
		SlotRelease: SlotReleasing,
		SlotDrop:    SlotAbsent,
	},
	SlotReleasing: {
		SlotAbandon:  SlotOwned, // The upstream has refused to create the namesake.
		SlotHandOver: SlotReleased,
		SlotDrop:     SlotDropping,
	},
	SlotReleased: {
		SlotTakeOver: SlotTakingOver,
		SlotForward:  SlotForwarded,
		SlotDrop:     SlotAbsent,
		SlotForget:   SlotAbsent,
	},
	SlotForwarded: {
		SlotForward: SlotForwarded,
		SlotSettle:  SlotReleased,
		SlotDrop:    SlotAbsent,
		SlotForget:  SlotAbsent,
	},
	SlotDropping: {
		SlotNamesakeGone: SlotAbsent,
	},
}

// After returns the phase that an event leads to, and whether the event can happen in this phase.
func (p SlotPhase) After(event SlotEvent) (next SlotPhase, possible bool) {
	next, possible = slotTransitions[p][event]
	return next, possible
}

// Allows reports whether an event can happen in this phase.
func (p SlotPhase) Allows(event SlotEvent) bool {
	_, possible := p.After(event)
	return possible
}

// Namesake is what the relay has recorded of the upstream's slot with the same name as one of its own:
// the original during a takeover, and the new slot during and after a release.
type Namesake struct {
	// Position is a physical slot's restart_lsn, or a logical one's confirmed_flush_lsn.
	Position protocol.LSN `json:"position,omitzero"`
	// Inexact says that the upstream would not tell the position. Position is then an upper bound, or zero.
	Inexact bool `json:"hidden,omitzero"`
	// Followed says that a stand-in may have moved the namesake, as far as the consumer has flushed.
	Followed bool `json:"followed,omitzero"`
	// Adopted says that the record of a physical slot has its original's xmins, so the takeover needs no consumer.
	Adopted bool `json:"adopted,omitzero"`
}

// Sighting is what the upstream says of a slot's namesake now.
type Sighting struct {
	Exists bool
	// Position and Inexact mean what they do in a Namesake.
	Position protocol.LSN
	Inexact  bool
	// OtherType says that the namesake is logical although the relay's slot is physical.
	OtherType bool
	// Usable says that a physical slot reserves WAL, or that a logical one can be the source of a feed.
	Usable bool
	// Active says that something streams from the namesake. That is known only of a logical slot.
	Active bool
	// Synchronized says that synchronized_standby_slots names the namesake.
	Synchronized bool
}

// ReasonToKeep says why the namesake must not be dropped. It returns "" if it may be.
func (n Namesake) ReasonToKeep(seen Sighting) string {
	switch {
	case seen.Synchronized:
		return "synchronized_standby_slots names it"
	case seen.OtherType:
		return "a logical slot has taken its name"
	case n.Inexact || seen.Inexact:
		return "the relay cannot see whether it has moved (on PostgreSQL 14 that takes an SQL login)"
	// Only a move forward shows use. A crash of the upstream moves a slot back, and invalidation clears its position.
	case seen.Position > n.Position:
		return "it has moved since the takeover began, so something else uses it"
	}
	return ""
}
