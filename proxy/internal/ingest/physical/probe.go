package physical

import (
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// CompareWAL makes sure that the WAL of a server on the spool's timeline continues the spool's. It
// goes by that server alone, whatever the receiver is doing, and leaves the connection fit only for closing.
//
// It passes a server that has removed the WAL at the spool's end, or cannot read it. That is a gap
// in the WAL and says nothing of a fork, and a feed has a slot and an overlap of its own.
func (r *Receiver) CompareWAL(conn *upstream.Conn) error {
	view := r.wal.View()
	if !r.Config.Physical || !view.Started() {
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
		return r.short(conn, identity.Flushed, view.End())
	}
	err = r.probe(conn, view)
	if code := protocol.CodeOf(err); code == protocol.UndefinedFile || code == protocol.DataCorrupted {
		return nil
	}
	return err
}

// probe fetches the spool's end without a slot, and compares it. It leaves the stream running.
func (r *Receiver) probe(conn *upstream.Conn, view *spool.View) error {
	err := r.probeOverlap(conn, view, true)
	if protocol.CodeOf(err) == protocol.UndefinedFile { // The wide overlap reaches into a segment that the upstream may have removed.
		err = r.probeOverlap(conn, view, false)
	}
	return err
}

func (r *Receiver) probeOverlap(conn *upstream.Conn, view *spool.View, wide bool) error {
	overlap, err := readOverlap(view, wide)
	if err != nil || overlap.done() {
		return err
	}
	stream, err := conn.Start("", overlap.from, upstream.TimelineFor(view.History(), view.SegmentSize(), overlap.from))
	for err == nil && !overlap.done() {
		var event upstream.Event
		if event, err = stream.Next(); err == nil && !event.IsKeepalive && !overlap.consume(&event.WAL) {
			return r.otherWAL(overlap.end)
		}
	}
	return err
}
