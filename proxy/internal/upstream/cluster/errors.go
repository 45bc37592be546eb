package cluster

import (
	"errors"

	"github.com/walrelay/walrelay/protocol"
)

var errNotReached error = protocol.Errorf(protocol.CannotConnectNow, "the relay has not reached its upstream yet")

// haltError says that the upstream's WAL does not continue the spool's.
type haltError struct{ error }

func (e haltError) Unwrap() error { return e.error }

// Halt wraps a cause as an error that halts the relay, and gives it the hint that all such causes share.
func Halt(relay protocol.SlotName, cause *protocol.Error) error {
	return haltError{cause.WithHint("Point the relay at a server whose WAL continues the spool's. Otherwise let "+
		"consumers drain the spool, drop the slot %q and the feeds' slots on the upstream, and start the relay on an "+
		"empty data directory.", relay)}
}

// Halts reports whether an error halts the relay.
func Halts(err error) bool {
	_, halts := errors.AsType[haltError](err)
	return halts
}

// OtherSystem is the error for a server of another cluster than the spool came from.
func OtherSystem(relay protocol.SlotName, theirs, ours protocol.SystemID) error {
	return Halt(relay, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"the upstream is another database system: its identifier is %d, the spool's is %d", theirs, ours))
}

// NameTakenError says that the upstream has a slot with one of the relay's names, which is not the relay's.
type NameTakenError struct{ error }

func (e NameTakenError) Unwrap() error { return e.error }

// NameTaken returns a NameTakenError for the slot of that name.
func NameTaken(name protocol.SlotName) error {
	return NameTakenError{protocol.Errorf(protocol.DuplicateObject,
		"replication slot %q exists on the upstream, and this data directory did not create it", name).
		WithHint("Each relay of a cluster, in a chain too, needs a --name of its own. " +
			"If the relay of this name was lost, run walrelay recover, so that its consumers can go on. " +
			"If it has none, drop the slot with pg_drop_replication_slot.")}
}
