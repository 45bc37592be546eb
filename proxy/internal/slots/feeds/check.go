package feeds

import (
	"cmp"
	"context"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// server is an upstream that has passed a feed's check.
type server struct {
	upstream.Identity
	address string
	// slot is the feed's slot there.
	slot upstream.LogicalSlot
}

// check makes sure, before every START, that the upstream slot continues the log, as far as that
// shows without a stream from it. The rest is for the overlap to show.
func (f *Feed) check(ctx context.Context) (server, error) {
	if err := f.Log().CheckEnd(); err != nil {
		return server{}, err
	}
	conn, err := f.set.ControlDialer(f.Key()).Dial(ctx, upstream.ForControl)
	if err != nil {
		return server{}, err
	}
	defer conn.Close()
	if err := f.keepUp(ctx, conn); err != nil {
		return server{}, err
	}
	checked, err := f.inspect(conn)
	if err != nil {
		return server{}, err
	}
	f.update(func(s *Status) { s.Acknowledged = max(s.Acknowledged, checked.slot.Confirmed) })
	if checked.slot.Usable && !checked.slot.Failover {
		if err := conn.SetFailover(f.Slot, true); err != nil {
			return server{}, err
		}
	}
	// A relay cannot tell during its own upstream's outage, and has no commits of its own to wait.
	if !conn.Relay() {
		if err := f.readVotes(conn); err != nil {
			return server{}, err
		}
	}
	return checked, f.set.Receiver.CompareWAL(conn)
}

// keepUp follows a promotion, if there was one.
func (f *Feed) keepUp(ctx context.Context, conn *upstream.Conn) error {
	record := f.Record()
	identity, err := conn.Identify()
	if err != nil || identity.SystemID != record.SystemID {
		return err
	}
	if err := f.set.Receiver.Diverged(); err != nil {
		return err
	}
	if err := f.set.Receiver.Admit(identity.Timeline); err != nil {
		return err
	}
	if err := f.set.Pair.Check(ctx, f.set.Dialer, conn); err != nil {
		return err
	}
	history, err := conn.History(identity.Timeline)
	started := ""
	if err == nil && (conn.Standby() || record.Standby != "") {
		started, err = conn.StartTime()
	}
	if err == nil {
		err = f.follow(ctx, history, started != "" && started == record.Standby)
	}
	if !conn.Standby() {
		started = ""
	}
	if err != nil || started == record.Standby {
		return err
	}
	return f.store(func(r *spool.Feed) { r.Standby = started })
}

// Verify makes sure that a server's slot for the feed, and so any copy of it, continues the log.
func (f *Feed) Verify(conn *upstream.Conn) (upstream.Identity, upstream.LogicalSlot, error) {
	_, end := f.Range()
	checked, err := f.inspect(conn)
	if err == nil && checked.Flushed < end {
		err = behind(end)
	}
	if err == nil {
		err = f.prove(conn, checked)
	}
	return checked.Identity, checked.slot, err
}

// inspect compares a server's identity, history and slot with the feed.
func (f *Feed) inspect(conn *upstream.Conn) (server, error) {
	record := f.Record()
	start, end := f.Range()
	identity, err := conn.Identify()
	if err != nil {
		return server{}, err
	}
	history, err := conn.History(identity.Timeline)
	if err != nil {
		return server{}, err
	}
	slot, err := conn.InspectLogicalSlot(f.Slot)
	switch err = cmp.Or(err, f.set.Receiver.Diverged()); {
	case err != nil:
	case identity.SystemID != record.SystemID:
		err = broken("the upstream is another database system than the feed came from")
	case identity.Timeline > record.History.Tip() && history.Fork(record.History) >= start:
		err = protocol.Errorf(protocol.CannotConnectNow, "the feed has not followed the upstream to timeline %d yet", identity.Timeline)
	case history.Fork(record.History) < end, identity.Timeline < record.History.Tip():
		err = broken("the upstream's timeline %d forked at %s, before the feed's end %s", identity.Timeline, history.Fork(record.History), end)
	case record.Diverged != nil && record.Diverged.Rules(slot.Confirmed):
		err = record.Diverged.Problem
	case identity.Flushed < end && conn.Primary():
		found := feedback.Divergence{Problem: forked("the upstream has lost WAL from before the feed's end %s, on the same timeline", end)}
		if slot.Confirmed > identity.Flushed {
			found.Overrun = slot.Confirmed
		}
		err = f.diverge(found)
	// A relay goes by its own feed, which may have more than the server above it, and must be drained then.
	case identity.Flushed < end && !conn.Relay():
		err = behind(end)
	case !slot.Exists:
		err = broken("the feed's upstream slot %q does not exist", f.Slot)
	// PostgreSQL would go on from the slot's position without a word. A running stream has moved both.
	case slot.Confirmed > f.Log().View().End:
		err = broken("gap in the feed: it ends at %s, and its upstream slot %q is at %s", end, f.Slot, slot.Confirmed)
	}
	return server{Identity: identity, address: conn.RemoteAddr().String(), slot: slot}, err
}

// Continues reports whether all that another feed has lies on this one's history. Timelines do not
// show a restored server, so the upstream must have had the other's history since this one's stream began.
func (f *Feed) Continues(other *Feed) bool {
	ours, theirs := f.Record(), other.Record()
	_, end := other.Range()
	return ours.SystemID == theirs.SystemID && ours.History.Fork(theirs.History) >= end &&
		!f.lost() && !other.lost() && other.proof.heldSince(f.proof.began())
}

// lost reports whether the feed has stopped at a gap or a fork. An upstream relay has the feed's history
// even then, and says so only by its error.
func (f *Feed) lost() bool {
	failure := f.Status().Failure
	return f.Record().Diverged != nil || failure != nil && failure.Code == protocol.ObjectNotInPrerequisiteState
}

func behind(end protocol.LSN) error {
	return protocol.Errorf(protocol.CannotConnectNow, "the upstream's WAL ends before the feed's end %s", end)
}

func broken(format string, args ...any) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, format, args...).
		WithHint("If this is the right upstream, the changes after the feed's end are lost to it. " +
			"Let its consumers drain the spool, then drop their slots and copy their tables again.")
}
