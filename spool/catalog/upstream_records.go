package catalog

import (
	"github.com/walrelay/walrelay/protocol"
)

var upstreamKey = recordKey{kind: kindUpstream}

// Upstream is what the relay remembers of its upstream.
type Upstream struct {
	// Slot is the relay's own slot on the upstream. It is recorded before it is created.
	Slot protocol.SlotName `json:"slot,omitzero"`
	// SystemID and Timeline are recorded only by a relay that takes no WAL.
	SystemID protocol.SystemID   `json:"system_id,omitzero,string"`
	Timeline protocol.TimelineID `json:"timeline,omitzero"`
	// Settings are answers to SHOW, kept for outages.
	Settings map[string]string `json:"settings,omitzero"`
	// DeadEnd says why the spool's WAL will get no further.
	// It is nil again once a server is seen to continue the spool.
	DeadEnd *protocol.Error `json:"dead_end,omitempty"`
	// End is a position that the upstream's WAL is known to reach.
	// It is recorded when a stream stops short of that position.
	End protocol.LSN `json:"end,omitzero"`
}

// Upstream returns the upstream's record, which is zero before first contact.
func (c *Catalog) Upstream() (Upstream, error) { return getRecord[Upstream](c, upstreamKey) }

// PutUpstream replaces the upstream's record.
func (c *Catalog) PutUpstream(u Upstream) error { return putRecord(c, upstreamKey, u) }
