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
	return ActiveFor(name, user.PID()).WithDetail("It is in use by %s.", user)
}

// ActiveFor is PostgreSQL's error for a slot that another process is using.
func ActiveFor(name protocol.SlotName, pid uint32) *protocol.Error {
	return protocol.Errorf(protocol.ObjectInUse, "replication slot %q is active for PID %d", name, pid)
}

// OtherDatabase is PostgreSQL's error for a logical slot of another database than the session's.
func OtherDatabase(name protocol.SlotName) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"replication slot %q was not created in this database", name)
}

// CannotAdvance is PostgreSQL's error for advancing a slot without a position.
func CannotAdvance(name protocol.SlotName) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q cannot be advanced", name).
		WithDetail("This slot has never previously reserved WAL, or it has been invalidated.")
}

// AdvanceBackwards is the error of PostgreSQL, in that major version, for advancing a slot to before its position. The
// version is zero if it is not known.
func AdvanceBackwards(to, position protocol.LSN, major int) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"cannot advance replication slot to %s, minimum is %s", to.Text(major), position.Text(major))
}

// CopyAsOtherType is PostgreSQL's error for copying a slot with the function for the other type. logical is the type of
// the source. The message has the two types the wrong way round, as PostgreSQL's has.
func CopyAsOtherType(name protocol.SlotName, logical bool) error {
	if logical {
		return protocol.Errorf(protocol.FeatureNotSupported,
			"cannot copy physical replication slot %q as a logical replication slot", name)
	}
	return protocol.Errorf(protocol.FeatureNotSupported,
		"cannot copy logical replication slot %q as a physical replication slot", name)
}

// ErrCopyUnreserved is PostgreSQL's error for copying a slot without a position.
var ErrCopyUnreserved error = protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
	"cannot copy a replication slot that doesn't reserve WAL")

// ErrCopyOtherPlugin refuses a copy whose backlog no feed has.
var ErrCopyOtherPlugin error = protocol.Errorf(protocol.FeatureNotSupported,
	"a copy of a slot in the relay cannot have another output plugin")

// Invalidated is the error for a slot that was evicted.
func Invalidated(name protocol.SlotName) error {
	return invalidatedError{name: name, error: invalidated("can no longer access replication slot %q", name)}
}

func invalidated(format string, name protocol.SlotName) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, format, name).
		WithDetail("It was invalidated when it no longer fitted into the spool, or by a resync that has not ended.").
		WithHint("For a subscriber, run walrelay resync. Otherwise drop the slot and create it again.")
}

type invalidatedError struct {
	error
	name protocol.SlotName
}

func (e invalidatedError) Unwrap() error { return e.error }

// Access is a way in which a client uses a slot.
type Access int

// The ways that older versions of PostgreSQL have different errors for. ByStream is a logical stream, and BySQL a get
// or a peek.
const (
	ByStream Access = iota
	BySQL
	ByAdvance
	ByAlter
)

// Worded returns the error of Invalidated as that version of PostgreSQL words it, since clients tell a lost slot by the
// words. It returns any other error as it is.
func Worded(err error, major int, access Access) error {
	lost, is := errors.AsType[invalidatedError](err)
	switch {
	case !is || major >= 18:
		return err
	case access == ByAdvance:
		return invalidated("replication slot %q cannot be advanced", lost.name)
	case access == ByAlter:
		return invalidated("cannot alter invalid replication slot %q", lost.name)
	case access == ByStream && major < 16:
		return invalidated("cannot read from logical replication slot %q", lost.name)
	}
	return invalidated("can no longer get changes from replication slot %q", lost.name)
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
		WithHint("Run walrelay resync %[1]s. Or undo those transactions, which walrelay feed list "+
			"shows as set aside, run walrelay slot rewind %[1]s --to %[2]s, and then the pg_replication_origin_advance "+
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
