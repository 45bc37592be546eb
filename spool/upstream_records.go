package spool

import (
	"github.com/walrelay/walrelay/protocol"
)

const upstreamKey = "upstream"

// Upstream is what the relay remembers of its upstream.
type Upstream struct {
	// Slot is the relay's own slot there. It is recorded before it is created.
	Slot protocol.SlotName `json:"slot,omitzero"`
	// SystemID and Timeline are recorded only by a relay that takes no WAL.
	SystemID protocol.SystemID   `json:"system_id,omitzero,string"`
	Timeline protocol.TimelineID `json:"timeline,omitzero"`
	// Settings are answers to SHOW, kept for outages.
	Settings map[string]string `json:"settings,omitzero"`
}

// Upstream returns the record, which is zero before first contact.
func (c *Catalog) Upstream() (Upstream, error) { return getRecord[Upstream](c, upstreamKey) }

// PutUpstream replaces the record.
func (c *Catalog) PutUpstream(u Upstream) error { return putRecord(c, upstreamKey, u) }
