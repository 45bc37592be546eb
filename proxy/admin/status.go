package admin

import (
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Status is a snapshot of a relay. Throughout, an LSN or a transaction ID that is
// not known or not claimed is left out of the JSON.
type Status struct {
	Name    string `json:"name"`
	Version string `json:"version"`
	// Listen is the address that consumers connect to.
	Listen    string     `json:"listen"`
	Upstream  Upstream   `json:"upstream"`
	Spool     Spool      `json:"spool"`
	Oldest    Oldest     `json:"oldest"`
	Feeds     []Feed     `json:"feeds"`
	Slots     []Slot     `json:"slots"`
	Consumers []Consumer `json:"consumers"`
	// Guard is left out without failover.wait_for, and Mirror if the relay is in no pair.
	Guard    *Guard    `json:"guard,omitempty"`
	Standbys []Standby `json:"standbys"`
	Mirror   *Mirror   `json:"mirror,omitempty"`
	// DroppedSlots can be restored.
	DroppedSlots []Slot   `json:"dropped_slots"`
	Settings     Settings `json:"settings"`
}

// Settings says how the settings in force relate to their files.
type Settings struct {
	// LoadedAt is the start, or the last reload that succeeded.
	LoadedAt time.Time `json:"loaded_at"`
	// Problem says why the last reload was refused.
	Problem *protocol.Error `json:"problem,omitempty"`
	// PendingRestart has the keys whose new values only a restart applies.
	PendingRestart []string `json:"pending_restart,omitempty"`
	// CertificateExpires is when the certificate that consumers are shown, or one in its chain, ends.
	CertificateExpires time.Time `json:"certificate_expires,omitzero"`
}

// Upstream is the state of the WAL connection.
type Upstream struct {
	// State is connecting, streaming, paused (the spool is full) or halted (the
	// upstream's WAL does not continue the spool's, or two hosts are primaries). A relay that takes no WAL is
	// reachable in place of streaming.
	State   string    `json:"state"`
	Since   time.Time `json:"since"`
	Address string    `json:"address"`
	// Ack is the mode in force: spool or downstream.
	Ack string `json:"ack"`
	// EndLSN is how far the upstream's WAL was last known to reach.
	EndLSN protocol.LSN `json:"end_lsn,omitzero"`
	// Problem says why the relay is not streaming.
	Problem *protocol.Error `json:"problem,omitempty"`
	// Warning says why the upstream may not be keeping what consumers need.
	Warning string `json:"warning,omitempty"`
}

// Spool describes the durable WAL, which is [StartLSN, EndLSN). The sizes count feeds too.
type Spool struct {
	SystemID     protocol.SystemID   `json:"system_id,omitzero,string"`
	Timeline     protocol.TimelineID `json:"timeline,omitzero"`
	StartLSN     protocol.LSN        `json:"start_lsn,omitzero"`
	EndLSN       protocol.LSN        `json:"end_lsn,omitzero"`
	SizeBytes    uint64              `json:"size_bytes"`
	MaxSizeBytes uint64              `json:"max_size_bytes"`
	// FreeBytes is what the volume can still give, less what the relay leaves free.
	FreeBytes uint64 `json:"free_bytes"`
	// Damage is what was found unreadable, and is not fetched again or trimmed yet.
	Damage []Damage `json:"damage,omitempty"`
}

// Damage is a part of the spool that cannot be read: the positions [StartLSN, EndLSN).
type Damage struct {
	// Feed is left out for WAL.
	Feed     protocol.SlotName `json:"feed,omitempty"`
	StartLSN protocol.LSN      `json:"start_lsn"`
	EndLSN   protocol.LSN      `json:"end_lsn"`
	Cause    string            `json:"cause"`
	// Note says why it is not fetched again.
	Note string `json:"note,omitempty"`
}

// Oldest names the oldest claims. A holder is a slot's name, or a consumer without one.
type Oldest struct {
	// LSN is the oldest WAL that is needed.
	LSN               protocol.LSN `json:"lsn,omitzero"`
	LSNHolder         string       `json:"lsn_holder,omitempty"`
	Xmin              uint32       `json:"xmin,omitzero"`
	XminHolder        string       `json:"xmin_holder,omitempty"`
	CatalogXmin       uint32       `json:"catalog_xmin,omitzero"`
	CatalogXminHolder string       `json:"catalog_xmin_holder,omitempty"`
}

// Progress is what a consumer has reported. Transaction IDs are as
// pg_replication_slots shows them, without their epoch.
type Progress struct {
	FlushLSN  protocol.LSN `json:"flush_lsn,omitzero"`
	ReplayLSN protocol.LSN `json:"replay_lsn,omitzero"`
	// LagBytes is from FlushLSN to the end of the WAL or the feed, less DelayedBytes, which
	// a slot's delay does not let go yet. It is zero without a FlushLSN.
	LagBytes     uint64 `json:"lag_bytes"`
	DelayedBytes uint64 `json:"delayed_bytes,omitzero"`
	// Lag is how long a logical slot's oldest unflushed position has been spooled, less its delay.
	Lag         Duration `json:"lag_seconds,omitzero"`
	Xmin        uint32   `json:"xmin,omitzero"`
	CatalogXmin uint32   `json:"catalog_xmin,omitzero"`
}

// SlotState says where a slot lives.
type SlotState string

// The states of a slot.
const (
	// Owned is a slot that only the relay has.
	Owned SlotState = "owned"
	// TakingOver is a slot whose original is still on the upstream.
	TakingOver SlotState = "taking_over"
	// Releasing is a slot on its way back to the upstream, and Released one that has arrived.
	Releasing SlotState = "releasing"
	Released  SlotState = "released"
	// Tunnelled is the upstream's own slot. It is listed while a consumer streams from it
	// through the relay, and if CREATE_REPLICATION_SLOT made it through the relay.
	Tunnelled SlotState = "tunnelled"
	// Invalidated is a slot that lost its WAL to spool.max_size.
	Invalidated SlotState = "invalidated"
	// Forked is a slot whose consumer has transactions that a promotion left behind. Its streams are refused.
	Forked SlotState = "diverged"
	// Promoted is a physical slot whose standby became the primary. It holds nothing until it is used again.
	Promoted SlotState = "promoted"
	// Mirrored is a slot on a mirror that is not promoted.
	Mirrored SlotState = "mirrored"
	// Dropped is a slot that can still be restored.
	Dropped SlotState = "dropped"
)

// Slot describes a slot.
type Slot struct {
	Name protocol.SlotName `json:"name"`
	// Type is physical or logical.
	Type     string    `json:"type"`
	State    SlotState `json:"state"`
	Database string    `json:"database,omitempty"`
	// Feed serves a logical slot, or will once it has passed the changes of an earlier key.
	Feed          protocol.SlotName `json:"feed,omitempty"`
	Temporary     bool              `json:"temporary"`
	Active        bool              `json:"active"`
	InactiveSince time.Time         `json:"inactive_since,omitzero"`
	Progress
	// Gate is left out if it does nothing.
	Gate   *Gate   `json:"gate,omitempty"`
	Resent *Resent `json:"resent,omitempty"`
	// DroppedAt and KeptUntil are set on a dropped slot.
	DroppedAt time.Time `json:"dropped_at,omitzero"`
	KeptUntil time.Time `json:"kept_until,omitzero"`
	// Note says why a takeover or release is not over, or that its feed has failed.
	Note string `json:"note,omitempty"`
}

// Consumer describes a stream.
type Consumer struct {
	// PID is what the client takes for its server's process ID.
	PID             uint32            `json:"pid"`
	ApplicationName string            `json:"application_name"`
	Address         string            `json:"address"`
	Slot            protocol.SlotName `json:"slot,omitempty"`
	Since           time.Time         `json:"since"`
	SentLSN         protocol.LSN      `json:"sent_lsn,omitzero"`
	Progress
}

// Feed describes a spooled pgoutput stream.
type Feed struct {
	// Name is that of its upstream slot.
	Name protocol.SlotName `json:"name"`
	// State is creating, connecting, streaming, paused (the spool is full), failed (its
	// consumers get Problem once they have drained it), retiring, retired (it has no upstream
	// slot, and is kept for slots whose key has changed), set_aside (it has what another
	// feed had past a fork), or salvaging and then salvaged. On a mirror, mirrored stands for the first five.
	State string `json:"state"`

	Database     string   `json:"database"`
	Publications []string `json:"publications"`
	Binary       bool     `json:"binary"`
	Messages     bool     `json:"messages"`
	// Origin is any or none.
	Origin   string            `json:"origin"`
	Settings map[string]string `json:"settings,omitempty"`

	// It has the transactions that committed in [StartLSN, EndLSN).
	StartLSN  protocol.LSN        `json:"start_lsn,omitzero"`
	EndLSN    protocol.LSN        `json:"end_lsn,omitzero"`
	SizeBytes uint64              `json:"size_bytes"`
	Slots     []protocol.SlotName `json:"slots"`
	// KeptUntil is set on a feed that outlives its last slot, which Note explains.
	KeptUntil time.Time `json:"kept_until,omitzero"`
	Note      string    `json:"note,omitempty"`

	Problem *protocol.Error `json:"problem,omitempty"`
	// Warning is the upstream's last one on the stream.
	Warning string `json:"warning,omitempty"`
}
