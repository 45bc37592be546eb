// Package audit builds the entries of the audit log. Whoever makes a change stores its
// entry in the same write, so neither exists without the other.
package audit

import (
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Action names a kind of entry.
type Action string

// An operator's actions are named after their commands. Stop, Hold, Diverge and GiveUp are the relay's own.
const (
	Set        Action = "set"
	Pause      Action = "pause"
	Resume     Action = "resume"
	StopBefore Action = "stop-before"
	Step       Action = "step"
	Skip       Action = "skip"
	Unskip     Action = "unskip"
	Create     Action = "create"
	Adopt      Action = "adopt"
	Rewind     Action = "rewind"
	Advance    Action = "advance"
	Drop       Action = "drop"
	Restore    Action = "restore"
	Resync     Action = "resync"
	Recover    Action = "recover"
	Promote    Action = "promote"
	Stop       Action = "stop"
	Hold       Action = "hold"
	Diverge    Action = "diverge"
	GiveUp     Action = "give-up"
)

// Actor is who acts, and the reason that they gave.
type Actor struct{ Who, Reason string }

// Relay is the actor of what the relay does by itself.
var Relay = Actor{Who: "walrelay"}

// Entry returns the entry for an action that happens now.
func (a Actor) Entry(slot protocol.SlotName, action Action, format string, args ...any) catalog.AuditEntry {
	return catalog.AuditEntry{
		Time: time.Now(), Who: a.Who, Reason: a.Reason,
		Slot: slot, Action: string(action), What: fmt.Sprintf(format, args...),
	}
}

// Item names a transaction, or a logical message outside one.
func Item(xid protocol.XID, pos protocol.LSN) string {
	if xid == 0 {
		return fmt.Sprint("the message at ", pos)
	}
	return fmt.Sprintf("transaction %d at %s", xid, pos)
}

// Log repeats stored entries in the relay's log.
func Log(log *zap.Logger, entries ...catalog.AuditEntry) {
	for _, e := range entries {
		level, message := zap.InfoLevel, "audit"
		if Action(e.Action) == Hold {
			level, message = zap.WarnLevel, "a slot is held, and waits for an operator"
		}
		fields := []zap.Field{
			zap.String("slot", string(e.Slot)), zap.String("action", e.Action),
			zap.String("who", e.Who), zap.String("what", e.What),
		}
		if e.Reason != "" {
			fields = append(fields, zap.String("reason", e.Reason))
		}
		log.Log(level, message, fields...)
	}
}
