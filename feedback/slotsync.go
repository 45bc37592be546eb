package feedback

import (
	"github.com/walrelay/walrelay/protocol"
)

// ServerSlot is a row of a server's pg_replication_slots. The zero one does not exist.
type ServerSlot struct {
	Name protocol.SlotName
	// Database and Plugin are empty for a physical slot.
	Database, Plugin string
	// Position is a logical slot's confirmed_flush_lsn, and a physical one's restart_lsn.
	Position          protocol.LSN
	Xmin, CatalogXmin protocol.XID

	Active, Temporary, TwoPhase, Failover, Synced, Invalidated bool
}

// Passed reports whether a slot needs nothing that a copy lacks. Until then the copy, which
// began at the standby's present and cannot go back, would skip changes.
func (s ServerSlot) Passed(other ServerSlot) bool {
	return other.Position != 0 && !other.Invalidated && s.Position >= other.Position &&
		(s.Database == "" || int32(s.CatalogXmin-other.CatalogXmin) >= 0)
}

// Tenure is the relay's right to a slot on a standby.
type Tenure string

const (
	// Wanted is a slot that should be there. If one is, it is somebody else's.
	Wanted Tenure = "wanted"
	// Created is the relay's, or is about to be.
	Created Tenure = "created"
	// Adopted was the source when that server was the primary. It is advanced, but never dropped.
	Adopted Tenure = "adopted"
)

// SyncStep is the next thing to do about a slot on a standby.
type SyncStep int

// The steps. Forget is for a slot that is neither here nor there.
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

// The states. A blocked slot takes an operator.
const (
	SyncReady   SyncState = "ready"
	SyncWaiting SyncState = "waiting"
	SyncBlocked SyncState = "blocked"
)

// SyncPlan is a step, and the slot's state before it.
type SyncPlan struct {
	Step SyncStep
	// To is where to advance it.
	To    protocol.LSN
	State SyncState
	// Note says why it is not ready. It names no position, so that it changes only with the state.
	Note string
}

// PlanSync compares a slot of the primary with its copy on a standby that has replayed so far.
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
		return SyncPlan{State: SyncBlocked, Note: "the standby has a slot of this name that the relay did not create; drop it there"}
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
	// It has them from when that server was the primary. They never move, and its feedback would stop VACUUM on the new one.
	case kept.holdsRowsUnused():
		return SyncPlan{Step: ClearXmins, State: SyncReady}
	case to > kept.Position:
		return SyncPlan{Step: AdvanceCopy, To: to, State: SyncReady}
	}
	return SyncPlan{State: SyncReady}
}

// holdsRowsUnused reports whether a physical slot has an xmin, and no consumer to move it.
func (s ServerSlot) holdsRowsUnused() bool {
	return s.Database == "" && !s.Active && (s.Xmin != 0 || s.CatalogXmin != 0)
}

func (s ServerSlot) flawAsCopyOf(source ServerSlot) string {
	switch {
	case s.Invalidated:
		return "its copy was invalidated"
	case s.Database != source.Database || s.Plugin != source.Plugin:
		return "the primary now has another slot of this name"
	}
	return ""
}

// flaw says why a slot of the primary cannot be copied, if so.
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
