package slots

import (
	"errors"

	"github.com/walrelay/walrelay/protocol"
)

// ErrNotHere says that the relay has no such slot, though the upstream may.
var ErrNotHere = errors.New("the slot is not in the relay")

// ErrNotPhysical refuses physical replication in a relay that takes no WAL.
var ErrNotPhysical error = protocol.Errorf(protocol.FeatureNotSupported, "this relay serves no physical replication").
	WithDetail("Its upstream.physical is false.")

var errNoWAL error = protocol.Errorf(protocol.CannotConnectNow, "cannot reserve WAL before the relay has reached its upstream")

// ErrReleased ends the logical stream of a slot that has gone back to the upstream.
var ErrReleased error = protocol.Fatalf(protocol.AdminShutdown, "terminating connection because the slot was released to the upstream")

// Missing is PostgreSQL's error for an unknown slot.
func Missing(name protocol.SlotName) *protocol.Error {
	return protocol.Errorf(protocol.UndefinedObject, "replication slot %q does not exist", name)
}

// NotInRelay is Missing for an operator, whose commands do not reach the upstream's slots.
func NotInRelay(name protocol.SlotName) *protocol.Error {
	return protocol.Errorf(protocol.UndefinedObject, "replication slot %q does not exist in the relay", name)
}

// Unchecked is for a slot that the relay lacks, and the upstream may have. A client that was told
// that it does not exist would take it for dropped, or make a new one and skip changes.
func Unchecked(name protocol.SlotName, cause error) error {
	return protocol.Errorf(protocol.ConnectionFailure, "cannot tell whether replication slot %q exists", name).
		WithDetail("The relay does not have it, and cannot look on the upstream: %v.", cause).
		WithHint("To let a standby drain the relay meanwhile, run walrelay slot create with its slot's name.")
}

func duplicate(name protocol.SlotName) *protocol.Error {
	return protocol.Errorf(protocol.DuplicateObject, "replication slot %q already exists", name)
}

func active(name protocol.SlotName, user *Client) error {
	return protocol.Errorf(protocol.ObjectInUse, "replication slot %q is active for PID %d", name, user.ID).
		WithDetail("It is in use by %s.", user)
}

func invalidated(name protocol.SlotName) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "can no longer access replication slot %q", name).
		WithDetail("It was invalidated when the spool reached its size limit.").
		WithHint("Drop the slot and create it again. If what its consumer needs is gone everywhere, copy its data anew.")
}

const ownSlotDetail = "The name belongs to the relay's own slots on the upstream."

func ownSlot(name protocol.SlotName) error {
	return protocol.Errorf(protocol.ObjectInUse, "replication slot %q is active", name).WithDetail(ownSlotDetail)
}

func otherTwin(name protocol.SlotName) error {
	return protocol.Errorf(protocol.DuplicateObject, "the upstream already has another replication slot %q", name).
		WithHint("Drop it there if nothing uses it.")
}
