package admin

import (
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Guard describes the failover guard, which keeps logical consumers from getting ahead of the standbys that may be
// promoted.
type Guard struct {
	WaitFor []protocol.SlotName `json:"wait_for"`
	// Any is how many of the slots in WaitFor are enough. Zero means that all are needed.
	Any int `json:"any,omitzero"`
	// Exempt is a slot that the guard does not wait for, because its standby has become the primary.
	Exempt protocol.SlotName `json:"exempt,omitzero"`
	// Holder is the slot that is furthest behind among those that count, and SafeLSN is how far its standby has flushed.
	// SafeLSN is zero while that is not known.
	SafeLSN protocol.LSN      `json:"safe_lsn,omitzero"`
	Holder  protocol.SlotName `json:"holder,omitzero"`
	// HeldBytes is how far the feeds reach beyond SafeLSN.
	HeldBytes uint64 `json:"held_bytes"`
	Problem   string `json:"problem,omitempty"`
}

// Standby is a [[standby]], or one of the upstream's hosts, as the relay last saw it.
type Standby struct {
	Address string `json:"address"`
	// State is connecting, unreachable, standby or primary.
	State string `json:"state"`
	// Sync says how slots get to the standby: native (sync_replication_slots), pulled (by the relay) or none.
	Sync    string       `json:"sync,omitempty"`
	Problem string       `json:"problem,omitempty"`
	Slots   []SyncedSlot `json:"slots"`
}

// SyncedSlot is a slot that a standby should have.
type SyncedSlot struct {
	Name     protocol.SlotName `json:"name"`
	Database string            `json:"database,omitempty"`
	// State is ready, waiting or blocked. A blocked slot needs an operator.
	State string       `json:"state"`
	Note  string       `json:"note,omitempty"`
	LSN   protocol.LSN `json:"lsn,omitzero"`
}

// Readiness says whether a promotion now would lose anything.
type Readiness struct {
	// Ready says that Reasons is empty, here and in every candidate.
	Ready bool `json:"ready"`
	// PrimaryLSN is left out if the primary does not answer.
	PrimaryLSN protocol.LSN `json:"primary_lsn,omitzero"`
	SpoolLSN   protocol.LSN `json:"spool_lsn,omitzero"`
	Candidates []Candidate  `json:"candidates"`
	Reasons    []Reason     `json:"reasons"`
	Warnings   []string     `json:"warnings,omitempty"`
}

// Candidate is a standby that could be promoted.
type Candidate struct {
	Address string `json:"address"`
	Ready   bool   `json:"ready"`
	// LSN is the end of the WAL that the standby has.
	LSN     protocol.LSN `json:"lsn,omitzero"`
	Reasons []Reason     `json:"reasons"`
}

// Reason is one reason not to promote a standby now.
type Reason struct {
	Code ReasonCode `json:"code"`
	Text string     `json:"text"`
}

// ReasonCode is a kind of Reason.
type ReasonCode string

// The kinds of Reason. Waiting does not cure LacksChanges: it means that a dead primary sent changes to a feed, and
// sent their WAL to nobody.
const (
	NoCandidate  ReasonCode = "no_candidate"
	Unreachable  ReasonCode = "unreachable"
	NotAStandby  ReasonCode = "not_a_standby"
	Diverged     ReasonCode = "diverged"
	LacksWAL     ReasonCode = "lacks_wal"
	LacksChanges ReasonCode = "lacks_changes"
	LacksSlot    ReasonCode = "lacks_slot"
	RelayBehind  ReasonCode = "relay_behind"
)

// Mirror describes a relay's part in a pair.
type Mirror struct {
	// Role is first, or mirror for one that is not promoted.
	Role string `json:"role"`
	// Generation counts the promotions of mirrors that have led to this relay.
	Generation uint32 `json:"generation"`
	// Peer is the mirror that a first relay waits for, or the relay that a mirror copies.
	Peer      protocol.SlotName `json:"peer,omitzero"`
	Connected bool              `json:"connected"`
	LastSeen  time.Time         `json:"last_seen,omitzero"`
	// Complete says that a mirror has caught up, and can be promoted.
	Complete bool `json:"complete,omitzero"`
	// Automatic says that the mirror would promote itself. A first relay says so once it has issued the permit.
	Automatic bool `json:"automatic,omitzero"`
	// PromoteAfter is the mirror's setting, as its permit has it.
	PromoteAfter Duration `json:"promote_after_seconds,omitzero"`
	// Unbacked says that a first relay which has taken over does not wait for Peer, until that has caught up.
	Unbacked bool `json:"unbacked,omitzero"`
	// Away has a first relay's other mirrors that have a slot there, and are not connected.
	Away []protocol.SlotName `json:"away,omitempty"`
	// Refusing says that a first relay serves nobody, since it may have been replaced.
	Refusing bool   `json:"refusing,omitzero"`
	Problem  string `json:"problem,omitempty"`
}
