package catalog

import (
	"fmt"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Slot is a consumer's durable position.
type Slot struct {
	Name  protocol.SlotName  `json:"name"`
	Phase feedback.SlotPhase `json:"phase"`
	// Logical is nil for a physical slot.
	Logical *Subscription `json:"logical,omitempty"`
	// Subscription is the one that a table copy has shown to use a logical slot. It is empty until one has.
	Subscription protocol.SubscriptionID `json:"subscription,omitempty"`
	// CopyFree says where a logical slot's transactions may be grouped for parallel apply.
	CopyFree feedback.CopyFree `json:"copy_free,omitzero"`
	// Flushed is a physical slot's restart_lsn, which is zero until it reserves WAL,
	// and a logical slot's confirmed_flush_lsn.
	Flushed  protocol.LSN     `json:"flushed,omitzero"`
	Replayed protocol.LSN     `json:"replayed,omitzero"`
	Horizon  protocol.Horizon `json:"horizon,omitzero"`
	// InactiveSince is when the last consumer left. It is zero while a consumer streams, and if one did when the relay
	// stopped.
	InactiveSince time.Time `json:"inactive_since,omitzero"`
	// Invalidated says that the slot lost its WAL to spool.max_size. It claims nothing.
	Invalidated bool `json:"invalidated,omitzero"`
	// Resyncing says that a resync has begun to give the slot's subscription a new one, and has not ended.
	Resyncing bool `json:"resyncing,omitzero"`
	// Recovery is set from walrelay recover until the slot's consumer has gone on.
	Recovery *Recovery `json:"recovery,omitempty"`
	// Mirror says that the slot retains WAL for a mirror of this relay.
	Mirror bool `json:"mirror,omitzero"`
	// Promoted says that a physical slot's standby became the primary. It claims nothing until it is used again.
	Promoted bool `json:"promoted,omitzero"`
	// PastFork is a fork beyond which the slot's standby had WAL of the old timeline. It is set until that standby streams
	// on the new timeline.
	PastFork protocol.LSN `json:"past_fork,omitzero"`
	// Parking is set while a physical slot's WAL does not fit into the spool.
	Parking feedback.Parking `json:"parking,omitzero"`
	// Quota is what an operator has set of the slot's share of the spool.
	Quota feedback.OwnQuota `json:"quota,omitzero"`
	// Namesake is the upstream's slot of the same name. It is zero in the phase SlotOwned.
	Namesake feedback.Namesake `json:"twin,omitzero"`
	// Stay is set in the phase SlotUpstream, once a stream from the slot has been tunnelled.
	Stay *Stay `json:"stay,omitempty"`
}

// Stay says why a slot stays on the upstream. It is immutable.
type Stay struct {
	feedback.Stay
	// Key is what the slot's consumer last asked for, or nil if no feed could have served that.
	Key *FeedKey `json:"key,omitempty"`
}

// Equal reports whether two stays have the same reason and key.
func (s Stay) Equal(other Stay) bool {
	return s.Stay == other.Stay && (s.Key == nil) == (other.Key == nil) && (s.Key == nil || s.Key.Equal(*other.Key))
}

// Slots returns every slot, by name.
func (c *Catalog) Slots() ([]Slot, error) {
	slots, err := listRecords[Slot](c, recordKey{kind: kindSlot})
	for i, slot := range slots {
		// Format 1 wrote the phase SlotForwarded in this way. A logical slot's position is never inexact otherwise.
		if slot.Phase == feedback.SlotReleased && slot.Logical != nil && slot.Namesake.Inexact {
			slots[i].Phase, slots[i].Namesake = feedback.SlotForwarded, feedback.Namesake{}
		}
	}
	return slots, err
}

// Fed reports whether the slot is a logical one that is served from feeds.
func (s Slot) Fed() bool { return s.Logical != nil && s.Flushed != 0 }

// Needs returns the position from which the slot needs a feed, or zero if it does not need that feed.
func (s Slot) Needs(id feedback.FeedID) protocol.LSN {
	if !s.Fed() {
		return 0
	}
	return s.Logical.Needs(id, s.Flushed)
}

// Feeds returns the feeds of all the slot's routes. A feed can be listed twice.
func (s Slot) Feeds() (ids []feedback.FeedID) {
	if s.Logical == nil {
		return nil
	}
	for _, route := range s.Logical.Routes() {
		ids = append(ids, route.Feeds()...)
	}
	return ids
}

// Move returns the fields of the record that decide the next step of a takeover or a release.
func (s Slot) Move() feedback.Move {
	return feedback.Move{
		Name: s.Name, Phase: s.Phase, Logical: s.Logical != nil,
		Flushed: s.Flushed, Invalidated: s.Invalidated, Namesake: s.Namesake,
	}
}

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

// SlotChanges are changes to slots that are stored together or not at all.
type SlotChanges struct {
	// Delete takes effect before Put.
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
