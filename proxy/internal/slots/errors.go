package slots

import (
	"errors"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// ErrNotHere says that the relay has no such slot, though the upstream may.
var ErrNotHere = errors.New("the slot is not in the relay")

// ErrNotPhysical refuses physical replication in a relay that takes no WAL.
var ErrNotPhysical error = protocol.Errorf(protocol.FeatureNotSupported, "this relay serves no physical replication").
	WithDetail("Its upstream.physical is false.")

// ErrNoWAL refuses a position in the WAL log before that has begun.
var ErrNoWAL error = protocol.Errorf(protocol.CannotConnectNow,
	"cannot reserve WAL before the relay has reached its upstream")

// ErrReleased ends the logical stream of a slot that has gone back to the upstream.
var ErrReleased error = protocol.Fatalf(protocol.AdminShutdown,
	"terminating connection because the slot was released to the upstream")

// ErrForked ends a stream in good order after a promotion. Its consumer comes back, and says what it has.
var ErrForked error = protocol.Fatalf(protocol.AdminShutdown,
	"terminating connection because the upstream is on a new timeline")

// ReconnectError ends a logical stream for a reason of the relay's own, where a direct stream would have gone on.
type ReconnectError struct{ error }

func (e ReconnectError) Unwrap() error { return e.error }

// Reconnect returns the ReconnectError whose client is told that cause.
func Reconnect(cause *protocol.Error) error { return ReconnectError{cause.WithHint("Connect again.")} }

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

// Duplicate is PostgreSQL's error for a name that is taken.
func Duplicate(name protocol.SlotName) *protocol.Error {
	return protocol.Errorf(protocol.DuplicateObject, "replication slot %q already exists", name)
}

func active(name protocol.SlotName, user *Client) error {
	return protocol.Errorf(protocol.ObjectInUse, "replication slot %q is active for PID %d", name, user.PID()).
		WithDetail("It is in use by %s.", user)
}

// Invalidated is the error for a slot that was evicted.
func Invalidated(name protocol.SlotName) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "can no longer access replication slot %q", name).
		WithDetail("It was invalidated when it no longer fitted into the spool.").
		WithHint("Drop the slot and create it again. If what its consumer needs is gone everywhere, copy its data anew.")
}

const ownSlotDetail = "The name belongs to the relay's own slots on the upstream."

// OwnSlot refuses the use of one of the relay's own slots on the upstream.
func OwnSlot(name protocol.SlotName) error {
	return protocol.Errorf(protocol.ObjectInUse, "replication slot %q is active", name).WithDetail(ownSlotDetail)
}

// Diverged is the error of a slot whose consumer has what was set aside.
func Diverged(name protocol.SlotName, fork feedback.Fork) *protocol.Error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"the consumer of replication slot %q has transactions that the new primary lacks, past the fork at %s",
		name, fork.At).
		WithHint("Copy its tables again under a new slot. Or undo those transactions, which walrelay feed list "+
			"shows as set aside, run walrelay slot rewind %s --to %s, and then the pg_replication_origin_advance "+
			"that it prints.", name, fork.At)
}

// OutsideSpool refuses a point, given that the spool has [start, end]. The time of its start may be zero.
func OutsideSpool(at admin.Point, start, end protocol.LSN, since time.Time) error {
	refusal := protocol.Errorf(protocol.InvalidParameterValue,
		"%s is outside the spool, which has %s to %s", at, start, end)
	if !since.IsZero() {
		refusal.Message += ", from " + admin.Point{Time: since}.String() + " until now"
	}
	return refusal.WithHint("The setting spool.retain says how far back it reaches.")
}
