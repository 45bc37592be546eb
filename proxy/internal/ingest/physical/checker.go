package physical

import (
	"fmt"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/wal"
)

// Checker compares a server's WAL with the spool's, and words the ways in which it can fail to continue that.
type Checker struct {
	relay protocol.SlotName
	wal   *wal.Log
}

// NewChecker returns the checker for the WAL log of the relay with that name.
func NewChecker(relay protocol.SlotName, walLog *wal.Log) Checker {
	return Checker{relay: relay, wal: walLog}
}

// CompareWAL makes sure that the WAL of a server on the spool's timeline continues the spool's. It
// goes by that server alone, whatever the receiver is doing, and leaves the connection fit only for closing.
//
// It passes a server that has removed the WAL at the spool's end, or cannot read it. That is a gap
// in the WAL and says nothing of a fork, and a feed has a slot and an overlap of its own.
func (c Checker) CompareWAL(conn *upstream.Conn) error {
	view := c.wal.View()
	if !view.Started() {
		return nil
	}
	identity, err := conn.Identify()
	if err != nil {
		return err
	}
	if identity.Timeline != view.History().Tip() {
		return protocol.Errorf(protocol.CannotConnectNow, "the upstream is on timeline %d, and the spool on timeline %d",
			identity.Timeline, view.History().Tip())
	}
	if identity.Flushed < view.End() {
		return c.short(conn, identity.Flushed, view.End())
	}
	err = c.probe(conn, view)
	if code := protocol.CodeOf(err); code == protocol.UndefinedFile || code == protocol.DataCorrupted {
		return nil
	}
	return err
}

// probe fetches the spool's end without a slot, and compares it. It leaves the stream running.
func (c Checker) probe(conn *upstream.Conn, view *wal.View) error {
	err := c.probeOverlap(conn, view, true)
	// The wide overlap reaches into a segment that the upstream may have removed.
	if protocol.CodeOf(err) == protocol.UndefinedFile {
		err = c.probeOverlap(conn, view, false)
	}
	return err
}

func (c Checker) probeOverlap(conn *upstream.Conn, view *wal.View, wide bool) error {
	overlap, err := readOverlap(view, wide)
	if err != nil || overlap.done() {
		return err
	}
	stream, err := conn.Start("", overlap.from, upstream.TimelineFor(view.History(), view.SegmentSize(), overlap.from))
	if err != nil {
		return err
	}
	for !overlap.done() {
		event, err := stream.Next()
		if err != nil {
			return err
		}
		matches := event.IsKeepalive || overlap.consume(&event.WAL)
		if !matches {
			return c.otherWAL(overlap.end)
		}
	}
	return nil
}

// gap is the error for a server that has removed the WAL after the spool's end.
func (c Checker) gap(cause error) error {
	return cluster.Halt(c.relay, protocol.Errorf(protocol.UndefinedFile,
		"gap in WAL: the spool ends at %s, and the upstream no longer has what follows", c.wal.View().End()).
		WithDetail("The upstream says: %v.", cause))
}

// diverged is the error for a server with another history than the spool's.
func (c Checker) diverged(message string) error {
	return cluster.Halt(c.relay, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "%s", message))
}

func (c Checker) otherWAL(before protocol.LSN) error {
	return c.diverged(fmt.Sprintf("the upstream's WAL before %s differs from the spool's, on the same timeline", before))
}

func (c Checker) olderTimeline(theirs, ours protocol.TimelineID) error {
	return c.diverged(fmt.Sprintf("the upstream is on timeline %d, behind the spool's timeline %d", theirs, ours))
}

// short is the error for a server whose WAL reaches only to flushed, before the spool's end.
func (c Checker) short(conn *upstream.Conn, flushed, end protocol.LSN) error {
	const format = "the upstream's WAL ends before the spool's end %s"
	if conn.Primary() {
		return cluster.Halt(c.relay, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, format, end).
			WithDetail("It reaches %s. The primary has lost WAL, or was restored from a copy.", flushed))
	}
	return protocol.Errorf(protocol.CannotConnectNow, format, end).
		WithDetail("It reaches %s.", flushed).WithHint("A standby or relay will catch up by itself.")
}
