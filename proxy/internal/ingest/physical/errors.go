package physical

import (
	"errors"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

var errNotStreaming = errors.New("the relay is not streaming from the upstream")

var errNotReached error = protocol.Errorf(protocol.CannotConnectNow, "the relay has not reached its upstream yet")

// ErrSpoolFull says why a stream from the upstream is paused.
var ErrSpoolFull error = protocol.Errorf(protocol.ConfigurationLimitExceeded, "the spool has reached spool.max_size").
	WithDetail("WAL piles up on the upstream until there is room.").
	WithHint("Let the slot that is furthest behind catch up, drop it, or raise spool.max_size.")

// ErrVolumeFull stands for ErrSpoolFull if it is the volume that sets the limit.
var ErrVolumeFull error = protocol.Errorf(protocol.DiskFull, "the spool has reached what its volume can give").
	WithDetail("WAL piles up on the upstream until there is room.").
	WithHint("Let the slot that is furthest behind catch up, drop it, or free or grow the volume.")

// NoRoom reports whether a stream is paused for one of those two.
func NoRoom(err error) bool { return errors.Is(err, ErrSpoolFull) || errors.Is(err, ErrVolumeFull) }

// haltError says that the upstream's WAL does not continue the spool's.
type haltError struct{ error }

func (e haltError) Unwrap() error { return e.error }

// nameTakenError says that somebody else has the relay's slot name.
type nameTakenError struct{ error }

func (e nameTakenError) Unwrap() error { return e.error }

// NameTaken says that the upstream has a slot with one of the relay's names, which is not the relay's.
func NameTaken(name protocol.SlotName) error {
	return nameTakenError{protocol.Errorf(protocol.DuplicateObject,
		"replication slot %q exists on the upstream, and this data directory did not create it", name).
		WithHint("Each relay of a cluster, in a chain too, needs a --name of its own. " +
			"If no relay has this one, drop the slot with pg_drop_replication_slot.")}
}

// halt gives a cause the remedy that all of its kind share.
func (r *Receiver) halt(cause *protocol.Error) error {
	return haltError{cause.WithHint("Point the relay at a server whose WAL continues the spool's. Otherwise let consumers "+
		"drain the spool, drop the slot %q on the server that it came from, and start the relay on an empty data directory.", r.Dialer.Name())}
}

func (r *Receiver) gap(view *spool.View, cause error) error {
	return r.halt(protocol.Errorf(protocol.UndefinedFile,
		"gap in WAL: the spool ends at %s, and the upstream no longer has what follows", view.End()).
		WithDetail("The upstream says: %v.", cause))
}

func (r *Receiver) diverged(format string, args ...any) error {
	return r.halt(protocol.Errorf(protocol.ObjectNotInPrerequisiteState, format, args...))
}

func (r *Receiver) otherWAL(before protocol.LSN) error {
	return r.diverged("the upstream's WAL before %s differs from the spool's, on the same timeline", before)
}

// short is the error for a server whose WAL reaches only to flushed, before the spool's end.
func (r *Receiver) short(conn *upstream.Conn, flushed, end protocol.LSN) error {
	const format = "the upstream's WAL ends before the spool's end %s"
	if conn.Primary() {
		return r.halt(protocol.Errorf(protocol.ObjectNotInPrerequisiteState, format, end).
			WithDetail("It reaches %s. The primary has lost WAL, or was restored from a copy.", flushed))
	}
	return protocol.Errorf(protocol.CannotConnectNow, format, end).
		WithDetail("It reaches %s.", flushed).WithHint("A standby or relay will catch up by itself.")
}

func (r *Receiver) otherSystem(theirs, ours protocol.SystemID) error {
	return r.diverged("the upstream is another database system: its identifier is %d, the spool's is %d", theirs, ours)
}

func (r *Receiver) olderTimeline(theirs, ours protocol.TimelineID) error {
	return r.diverged("the upstream is on timeline %d, behind the spool's timeline %d", theirs, ours)
}
