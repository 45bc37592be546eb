package admin

import "github.com/walrelay/walrelay/protocol"

// Room describes how a slot fits into the spool.
type Room struct {
	// MaxSizeBytes is the most that the slot's backlog may take. It is zero if only the spool's limit counts.
	MaxSizeBytes uint64 `json:"max_size_bytes,omitzero"`
	// WhenFull is wait or evict.
	WhenFull string `json:"when_full,omitempty"`
	// Parked is set while the slot's backlog goes on on the upstream.
	Parked *Parked `json:"parked,omitempty"`
	// Obstacle says why the relay cannot part the slot from the others. A physical slot with one is a laggard that cannot
	// be parked. A logical slot with one has to wait for a laggard on its feed.
	Obstacle *protocol.Error `json:"obstacle,omitempty"`
}

// Parked says where the rest of a slot's backlog waits.
type Parked struct {
	// UpstreamSlot keeps the WAL from FromLSN on. It is empty once the upstream has lost that WAL.
	UpstreamSlot protocol.SlotName `json:"upstream_slot,omitempty"`
	FromLSN      protocol.LSN      `json:"from_lsn"`
}

// QuotaChange sets a slot's share of the spool. An empty field changes nothing, and Default goes back to the config
// file's value.
type QuotaChange struct {
	// MaxSize is a size with its unit, or 0 for none.
	MaxSize  string `json:"max_size,omitempty"`
	WhenFull string `json:"when_full,omitempty"`
}

// Default is the value with which an operator takes a setting of one slot back.
const Default = "default"
