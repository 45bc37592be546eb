package spool

import (
	"fmt"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// SlotPhase says where a slot lives.
type SlotPhase string

const (
	// SlotOwned is a slot that only the relay has.
	SlotOwned SlotPhase = "owned"
	// SlotTakingOver is a slot whose original is still on the upstream.
	SlotTakingOver SlotPhase = "taking_over"
	// SlotReleasing is a slot that is being put back on the upstream.
	SlotReleasing SlotPhase = "releasing"
	// SlotReleased marks a slot that went back, so that it is not taken over again
	// before its consumer has left. It claims nothing.
	SlotReleased SlotPhase = "released"
	// SlotUpstream marks a logical slot that was created through the relay, and has not
	// been taken over. It claims nothing.
	SlotUpstream SlotPhase = "upstream"
	// SlotDropping marks a slot that was dropped in mid-move, until its twin is too. It claims nothing.
	SlotDropping SlotPhase = "dropping"
)

// Mark reports whether the record only remembers a slot that the relay does not have.
func (p SlotPhase) Mark() bool { return p == SlotReleased || p == SlotUpstream || p == SlotDropping }

// Slot is a consumer's durable position.
type Slot struct {
	Name  protocol.SlotName `json:"name"`
	Phase SlotPhase         `json:"phase"`
	// Logical is nil for a physical slot.
	Logical *Subscription `json:"logical,omitempty"`
	// Flushed is a physical slot's restart_lsn, which is zero until it reserves WAL,
	// and a logical slot's confirmed_flush_lsn.
	Flushed  protocol.LSN     `json:"flushed,omitzero"`
	Replayed protocol.LSN     `json:"replayed,omitzero"`
	Horizon  protocol.Horizon `json:"horizon,omitzero"`
	// InactiveSince is zero while a consumer streams, and if one did when the relay stopped.
	InactiveSince time.Time `json:"inactive_since,omitzero"`
	// Invalidated says that the slot lost its WAL to spool.max_size. It claims nothing.
	Invalidated bool `json:"invalidated,omitzero"`
	// Mirror says that it holds WAL for a mirror of this relay.
	Mirror bool `json:"mirror,omitzero"`
	// Promoted says that a physical slot's standby became the primary. It claims nothing until it is used again.
	Promoted bool `json:"promoted,omitzero"`
	// PastFork is a fork that its standby had WAL beyond, until that streams on the new timeline.
	PastFork protocol.LSN `json:"past_fork,omitzero"`
	// Twin is the upstream's slot of the same name, in any phase but SlotOwned.
	Twin Twin `json:"twin,omitzero"`
}

// Twin is where a slot on the upstream stood when the relay last set it aside.
type Twin struct {
	Position protocol.LSN `json:"position,omitzero"`
	// Hidden says that the upstream would not tell the position.
	Hidden bool `json:"hidden,omitzero"`
}

// Slots returns every slot, by name.
func (c *Catalog) Slots() ([]Slot, error) { return listRecords[Slot](c, recordKey{kind: kindSlot}) }

// DroppedSlot is a slot as it was when it was dropped, kept so that it can be restored.
type DroppedSlot struct {
	Slot
	DroppedAt time.Time `json:"dropped_at"`
}

// DropID tells a dropped slot from others of its name.
type DropID string

// ID returns the ID under which the dropped slot is stored.
func (s DroppedSlot) ID() DropID {
	return DropID(fmt.Sprintf("%s/%016x", s.Name, s.DroppedAt.UnixNano()))
}

// DroppedSlots returns every dropped slot, by name.
func (c *Catalog) DroppedSlots() ([]DroppedSlot, error) {
	return listRecords[DroppedSlot](c, recordKey{kind: kindDroppedSlot})
}

// SlotChanges are stored together or not at all.
type SlotChanges struct {
	// Delete comes before Put.
	Delete []protocol.SlotName
	Put    []Slot
	// Dropped has each dropped slot that has changed, and nil for one that is forgotten.
	Dropped map[DropID]*DroppedSlot
	Audit   []AuditEntry
}

// Empty reports whether there is nothing to store.
func (c SlotChanges) Empty() bool { return len(c.Put)+len(c.Delete)+len(c.Dropped)+len(c.Audit) == 0 }

// ChangeSlots stores changes to slots with their audit entries, all or none.
func (c *Catalog) ChangeSlots(changes SlotChanges) error {
	return c.commitAudited(changes.list(), changes.Audit)
}

// list returns the changes to the slots' records, without the audit entries.
func (c SlotChanges) list() (list changeList) {
	for _, name := range c.Delete {
		list.delete(recordKey{kind: kindSlot, name: string(name)})
	}
	for _, slot := range c.Put {
		addRecord(&list, recordKey{kind: kindSlot, name: string(slot.Name)}, slot)
	}
	for id, slot := range c.Dropped {
		if key := (recordKey{kind: kindDroppedSlot, name: string(id)}); slot == nil {
			list.delete(key)
		} else {
			addRecord(&list, key, *slot)
		}
	}
	return list
}
