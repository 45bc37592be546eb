package slots

import (
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Held is the error of a recovered slot whose consumer cannot go on, for that cause.
func Held(name protocol.SlotName, cause string) *protocol.Error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q is held: %s", name, cause).
		WithHint("For a subscriber, walrelay compare %[1]s shows what it lacks, and walrelay resync %[1]s mends and "+
			"revives it. Any other consumer needs a new slot and its data anew.", name)
}

// lost is the error of a slot that is invalidated.
func lost(s catalog.Slot) error {
	if cause := s.HeldFor(); cause != "" {
		return Held(s.Name, cause)
	}
	return Invalidated(s.Name)
}

// AwaitingFeed is the error of a recovered slot that has no feed yet.
func AwaitingFeed(name protocol.SlotName) *protocol.Error {
	return protocol.Errorf(protocol.CannotConnectNow, "replication slot %q is being recovered, and has no feed yet", name).
		WithHint("Try again. walrelay status says what it waits for.")
}

// Hold records why a recovered slot's consumer cannot go on. A slot without a feed is invalidated.
func (d *Draft) Hold(cause string) {
	next := *d.Recovery
	if next.Held == "" {
		d.tx.Audit(audit.Relay.Entry(d.Name, audit.Hold, "held the recovered slot: %s", cause))
	}
	next.Held, next.Seed, next.Key = cause, 0, nil
	d.Recovery, d.Invalidated = &next, !d.Fed()
}

// checkRecovered judges the position that a stream asks for, if its slot is a recovered one. A refusal is not final,
// since the client may not be the slot's own consumer.
func checkRecovered(d *Draft, start protocol.LSN) error {
	if d.Recovery == nil {
		return nil
	}
	plan := d.Recovery.Recovery
	plan.End = max(plan.End, d.Flushed) // The slot may have been advanced since.
	if cause := plan.Refusal(d.Logical.Fork.Trust(start)); cause != "" {
		d.Hold(cause)
		return Held(d.Name, cause)
	}
	return nil
}

// endRecovery notes that a stream has been let through from start, if its slot is a recovered one.
func endRecovery(d *Draft, start protocol.LSN) {
	if d.Recovery != nil {
		d.Recovery = nil
		d.tx.Audit(audit.Relay.Entry(d.Name, audit.Recover, "its consumer goes on from %s, with nothing lost", start))
	}
}

// refuseUnproven returns the error for a client that names no position, if its slot may lack changes.
func refuseUnproven(s catalog.Slot) error {
	if !s.Unproven() {
		return nil
	}
	return Held(s.Name, s.Recovery.Refusal(0))
}
