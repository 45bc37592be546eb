package feedback

import (
	"github.com/walrelay/walrelay/protocol"
)

// ServerSlot is a row of a server's pg_replication_slots. The zero ServerSlot stands for a slot that does not exist.
type ServerSlot struct {
	Name protocol.SlotName
	// Database and Plugin are empty for a physical slot.
	Database, Plugin string
	// Position is a logical slot's confirmed_flush_lsn, and a physical one's restart_lsn.
	Position protocol.LSN
	// Restart is the slot's restart_lsn, from which on the server keeps WAL for it.
	Restart           protocol.LSN
	Xmin, CatalogXmin protocol.XID

	Active, Temporary, TwoPhase, Failover, Synced, Invalidated bool
}

// Passed reports whether the slot s needs nothing that its copy, other, lacks. Until then the copy would skip changes,
// since it began at the standby's position of that time and cannot go back.
func (s ServerSlot) Passed(other ServerSlot) bool {
	return other.Position != 0 && !other.Invalidated && s.Position >= other.Position &&
		(s.Database == "" || int32(s.CatalogXmin-other.CatalogXmin) >= 0)
}

// Tenure is the relay's right to a slot on a standby.
type Tenure string

const (
	// Wanted is a slot that the standby should have, and that the relay has not created. If the standby has a slot of that
	// name, it is somebody else's.
	Wanted Tenure = "wanted"
	// Created is a slot that the relay has created, or is about to create.
	Created Tenure = "created"
	// Adopted is a slot that was the source of the copies when its server was the primary. The relay advances it, but
	// never drops it.
	Adopted Tenure = "adopted"
)

// SyncStep is the next thing to do about a slot on a standby.
type SyncStep int

// The steps. Forget ends the tracking of a slot that the primary no longer has, and of which the relay has no copy.
const (
	Rest SyncStep = iota
	Forget
	CreateCopy
	AdvanceCopy
	DropCopy
	ClearXmins
)

// SyncState says whether a slot would survive a promotion.
type SyncState string

// The states. A blocked slot stays so until an operator acts.
const (
	SyncReady   SyncState = "ready"
	SyncWaiting SyncState = "waiting"
	SyncBlocked SyncState = "blocked"
)

// SyncPlan is the next step for a slot's copy, and the slot's state before that step.
type SyncPlan struct {
	Step SyncStep
	// To is the position to which AdvanceCopy advances the copy.
	To    protocol.LSN
	State SyncState
	// Note says why the slot is not ready. It names no position, so that it changes only with the state.
	Note string
}

// PlanSync compares source, a slot of the primary, with kept, its copy on a standby, and returns the next step. The
// standby has replayed the WAL up to replayed.
func PlanSync(source, kept ServerSlot, tenure Tenure, replayed protocol.LSN) SyncPlan {
	flaw := source.flaw()
	switch {
	case source.Name == "" && (kept.Name == "" || tenure == Wanted):
		return SyncPlan{Step: Forget}
	case kept.Name == "" && flaw != "":
		return SyncPlan{State: SyncBlocked, Note: flaw}
	case kept.Name == "":
		return SyncPlan{Step: CreateCopy, State: SyncWaiting, Note: "its copy is being created"}
	case tenure == Wanted:
		const note = "the standby has a slot of this name that the relay did not create; drop it there"
		return SyncPlan{State: SyncBlocked, Note: note}
	case flaw == "":
		flaw = kept.flawAsCopyOf(source)
	}
	switch to := min(source.Position, replayed); {
	case flaw != "" && tenure == Adopted:
		return SyncPlan{State: SyncBlocked, Note: flaw + "; drop the slot on the standby"}
	case kept.Active && (flaw != "" || to > kept.Position):
		return SyncPlan{State: SyncBlocked, Note: "its copy is in use on the standby"}
	case flaw != "":
		return SyncPlan{Step: DropCopy, State: SyncWaiting, Note: flaw}
	// The copy's catalog_xmin may lead: each server raises it at its own times, by the same WAL.
	case kept.Position > source.Position:
		return SyncPlan{State: SyncWaiting, Note: "the slot on the primary has not passed its copy"}
	// The copy has xmins from when its server was the primary. They never move, and the standby's feedback would stop
	// VACUUM on the new primary.
	case kept.hasUnusedXmin():
		return SyncPlan{Step: ClearXmins, State: SyncReady}
	case to > kept.Position:
		return SyncPlan{Step: AdvanceCopy, To: to, State: SyncReady}
	}
	return SyncPlan{State: SyncReady}
}

// hasUnusedXmin reports whether a physical slot has an xmin, and no consumer to move it.
func (s ServerSlot) hasUnusedXmin() bool {
	return s.Database == "" && !s.Active && (s.Xmin != 0 || s.CatalogXmin != 0)
}

// flawAsCopyOf says why a standby's slot cannot serve as the copy of source. It returns "" if it can.
func (s ServerSlot) flawAsCopyOf(source ServerSlot) string {
	switch {
	case s.Invalidated:
		return "its copy was invalidated"
	case s.Database != source.Database || s.Plugin != source.Plugin:
		return "the primary now has another slot of this name"
	}
	return ""
}

// flaw says why a slot of the primary cannot be copied. It returns "" if the slot can be.
func (s ServerSlot) flaw() string {
	switch {
	case s.Name == "":
		return "the primary no longer has the slot, or it is no longer selected"
	case s.Invalidated:
		return "the slot on the primary was invalidated"
	case s.Position == 0:
		return "the slot on the primary has no position yet"
	case s.TwoPhase:
		return "the slot is two-phase, which a copy cannot be; on PostgreSQL 17 and later sync_replication_slots keeps that"
	}
	return ""
}
