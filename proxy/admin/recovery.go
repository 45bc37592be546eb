package admin

import (
	"errors"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// RecoverRequest says how to start over from what a lost relay has left.
type RecoverRequest struct {
	// Slots are further slots that the lost relay had, beside those in its ledger.
	Slots  []NamedSlot
	DryRun bool
	// Guarded is the operator's word that the guard never ceased to wait for the standby that is the primary now.
	Guarded bool
	// Reason is for the audit log.
	Reason string
}

// NamedSlot is a slot of a lost relay's that an operator names.
type NamedSlot struct {
	Name protocol.SlotName
	// Database is empty for a physical slot.
	Database string
}

// ParseNamedSlot reads NAME or DATABASE/NAME.
func ParseNamedSlot(text string) (NamedSlot, error) {
	slash := strings.LastIndexByte(text, '/')
	if slash == 0 {
		return NamedSlot{}, errors.New("the database before the slash is missing")
	}
	slot := NamedSlot{Name: protocol.SlotName(text[slash+1:]), Database: text[:max(slash, 0)]}
	return slot, slot.Name.Validate()
}

// Recovery is the result of walrelay recover.
type Recovery struct {
	DryRun bool `json:"dry_run,omitempty"`
	// Ledger says that the upstream had the lost relay's ledger.
	Ledger bool `json:"ledger"`
	// WALFrom is where the new spool's WAL begins.
	WALFrom protocol.LSN    `json:"wal_from_lsn,omitzero"`
	Slots   []RecoveredSlot `json:"slots"`
	// Leftovers are the lost relay's slots on the upstream. All but the one for WAL are dropped.
	Leftovers []protocol.SlotName `json:"leftovers"`
}

// RecoveredSlot says what becomes of one of a lost relay's slots.
type RecoveredSlot struct {
	Name protocol.SlotName `json:"name"`
	// Type is physical or logical.
	Type     string          `json:"type"`
	Database string          `json:"database,omitempty"`
	Outcome  RecoveryOutcome `json:"outcome"`
	// LSN is the position from which its consumer can be served.
	LSN protocol.LSN `json:"lsn,omitzero"`
	// Paused says that it had a pause, a stop point, a hold or skips, and is paused in their place.
	Paused bool   `json:"paused,omitempty"`
	Note   string `json:"note"`
}

// RecoveryOutcome says whether a recovered slot's consumer goes on.
type RecoveryOutcome string

// The outcomes. Depends is for a consumer that has yet to show where it stands.
const (
	GoesOn  RecoveryOutcome = "goes_on"
	Depends RecoveryOutcome = "depends"
	IsHeld  RecoveryOutcome = "held"
)
