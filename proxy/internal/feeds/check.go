package feeds

import (
	"cmp"
	"context"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// server is an upstream that has passed a feed's check.
type server struct {
	upstream.Identity
	address string
}

// check makes sure, before every START, that the upstream slot continues the log.
func (f *Feed) check(ctx context.Context) (server, error) {
	if err := f.Log().CheckEnd(); err != nil {
		return server{}, err
	}
	conn, err := f.set.ControlDialer(f.Key).Dial(ctx, upstream.ForControl)
	if err != nil {
		return server{}, err
	}
	defer conn.Close()
	if err := f.keepUp(ctx, conn); err != nil {
		return server{}, err
	}
	identity, slot, err := f.Verify(conn)
	if err != nil {
		return server{}, err
	}
	f.update(func(s *Status) { s.Acknowledged = max(s.Acknowledged, slot.Confirmed) })
	if slot.Usable && !slot.Failover {
		err = conn.SetFailover(f.Slot, true)
	}
	return server{Identity: identity, address: conn.RemoteAddr().String()}, err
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
func (f *Feed) Verify(conn *upstream.Conn) (identity upstream.Identity, slot upstream.LogicalSlot, err error) {
	record := f.Record()
	start, end := f.Range()
	if identity, err = conn.Identify(); err != nil {
		return identity, slot, err
	}
	history, err := conn.History(identity.Timeline)
	if err == nil {
		slot, err = conn.InspectLogicalSlot(f.Slot)
	}
	switch err = cmp.Or(err, f.set.Receiver.Diverged()); {
	case err != nil:
	case identity.SystemID != record.SystemID:
		err = broken("the upstream is another database system than the feed came from")
	case identity.Timeline > record.History.Tip() && history.Fork(record.History) >= start:
		err = protocol.Errorf(protocol.CannotConnectNow, "the feed has not followed the upstream to timeline %d yet", identity.Timeline)
	case history.Fork(record.History) < end, identity.Timeline < record.History.Tip():
		err = broken("the upstream's timeline %d forked at %s, before the feed's end %s", identity.Timeline, history.Fork(record.History), end)
	case identity.Flushed < end:
		err = protocol.Errorf(protocol.CannotConnectNow, "the upstream's WAL ends before the feed's end %s", end)
	case !slot.Exists:
		err = broken("the feed's upstream slot %q does not exist", f.Slot)
	// PostgreSQL would go on from the slot's position without a word. A running stream has moved both.
	case slot.Confirmed > f.Log().View().End:
		err = broken("gap in the feed: it ends at %s, and its upstream slot %q is at %s", end, f.Slot, slot.Confirmed)
	}
	return identity, slot, err
}

// Continues reports whether all that another feed has lies on this one's history.
func (f *Feed) Continues(other *Feed) bool {
	ours, theirs := f.Record(), other.Record()
	_, end := other.Range()
	return ours.SystemID == theirs.SystemID && ours.History.Fork(theirs.History) >= end
}

func broken(format string, args ...any) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, format, args...).
		WithHint("If this is the right upstream, the changes after the feed's end are lost to it. " +
			"Let its consumers drain the spool, then drop their slots and copy their tables again.")
}
