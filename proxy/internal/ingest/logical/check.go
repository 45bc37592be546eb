package logical

import (
	"context"
	"fmt"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// server is an upstream that has passed a feed's check.
type server struct {
	upstream.Identity
	address string
	// slot is the feed's slot there.
	slot  upstream.LogicalSlot
	major int
	// run stands for a primary and its start. It is empty for another kind of server.
	run string
	// unfit says why the feed cannot serve several keys from there. Otherwise restart is the slot's restart_lsn, if the
	// feed has several.
	unfit   feedback.Apart
	restart protocol.LSN
}

// check makes sure, before every START, that the upstream slot continues the log, as far as that
// shows without a stream from it. The rest is for the overlap to show.
func (s *source) check(ctx context.Context) (server, error) {
	if err := s.catchUpWithArchive(ctx); err != nil {
		return server{}, err
	}
	if err := s.feed.Log().CheckEnd(); err != nil {
		return server{}, err
	}
	conn, err := s.dialControl(ctx)
	if err != nil {
		return server{}, err
	}
	defer conn.Close()
	if err := s.keepUp(ctx, conn); err != nil {
		return server{}, err
	}
	if err := s.findSlot(ctx, conn); err != nil {
		return server{}, err
	}
	checked, err := s.inspect(conn)
	if err == nil {
		err = s.prepareShares(conn, &checked)
	}
	if err != nil {
		return server{}, err
	}
	s.feed.Update(func(status *feeds.Status) { status.Acknowledged = max(status.Acknowledged, checked.slot.Confirmed) })
	// A direct slot would be active. A job may be using this one just now, which does as well.
	if status := s.feed.Status(); status.Waits && status.Attended && checked.slot.Usable {
		if err := conn.TouchLogicalSlot(s.feed.Slot, checked.slot.Confirmed); err != nil {
			s.log.Debug("could not touch a parked feed's upstream slot", zap.Error(err))
		}
	}
	if failover := !s.feed.Key().NoFailover; checked.slot.Usable && checked.slot.Failover != failover {
		if err := conn.SetFailover(s.feed.Slot, failover); err != nil {
			return server{}, err
		}
	}
	if err := s.Cluster.ReadSynchrony(conn); err != nil {
		return server{}, err
	}
	if !s.Config.Physical {
		return checked, nil
	}
	return checked, s.checker.CompareWAL(conn)
}

// findSlot gives a feed whose upstream slot is missing, or past the log's end, another one if it can.
func (s *source) findSlot(ctx context.Context, conn *upstream.Conn) error {
	if err := s.inheritSlot(conn); err != nil {
		return err
	}
	return s.takeArchiveSlot(ctx, conn)
}

// dialControl opens a connection for commands about the feed. Its server has not been checked.
func (s *source) dialControl(ctx context.Context) (*upstream.Conn, error) {
	return cluster.ForKey(s.Dialer, s.feed.Key()).Dial(ctx, upstream.ForControl)
}

// keepUp follows a promotion, if there was one.
func (s *source) keepUp(ctx context.Context, conn *upstream.Conn) error {
	record := s.feed.Record()
	identity, err := conn.Identify()
	if err != nil || identity.SystemID != record.SystemID {
		return err
	}
	if err := s.Cluster.Diverged(); err != nil {
		return err
	}
	if err := s.Cluster.Admit(identity.Timeline); err != nil {
		return err
	}
	if err := s.Mirror.Check(ctx, s.Dialer, conn); err != nil {
		return err
	}
	history, err := conn.History(identity.Timeline)
	started := ""
	if err == nil && (conn.Standby() || record.Standby != "") {
		started, err = conn.StartTime()
	}
	if err == nil {
		err = s.follow(ctx, history, started != "" && started == record.Standby)
	}
	if !conn.Standby() {
		started = ""
	}
	if err != nil || started == record.Standby {
		return err
	}
	return s.feed.Store(func(r *catalog.Feed) { r.Standby = started })
}

// verify is Streams.Verify.
func (s *source) verify(ctx context.Context, conn *upstream.Conn) (upstream.Identity, upstream.LogicalSlot, error) {
	_, end := s.feed.Range()
	checked, err := s.inspect(conn)
	if err == nil && checked.Flushed < end {
		err = behind(end)
	}
	if err == nil {
		err = s.prove(ctx, conn, checked)
	}
	return checked.Identity, checked.slot, err
}

// inspect compares a server's identity, history and slot with the feed.
func (s *source) inspect(conn *upstream.Conn) (server, error) {
	record := s.feed.Record()
	start, end := s.feed.Range()
	identity, err := conn.Identify()
	if err != nil {
		return server{}, err
	}
	history, err := conn.History(identity.Timeline)
	if err != nil {
		return server{}, err
	}
	slot, err := conn.InspectLogicalSlot(s.feed.Slot)
	if err == nil {
		err = s.Cluster.Diverged()
	}
	if err != nil {
		return server{}, err
	}
	_, latestEnd := s.feed.Range()
	err = s.refusal(feedback.Continuity{
		SystemID: record.SystemID, History: record.History, Diverged: record.Diverged,
		Start: start, End: end, LatestEnd: latestEnd,
		Server: feedback.FeedServer{
			SystemID: identity.SystemID, History: history, Flushed: identity.Flushed,
			Primary: conn.Primary(), Relay: conn.Relay(), HasSlot: slot.Exists, Confirmed: slot.Confirmed,
		},
	})
	checked := server{Identity: identity, address: conn.RemoteAddr().String(), slot: slot, major: conn.MajorVersion()}
	if err == nil && conn.Primary() {
		checked.run, err = conn.StartTime()
		checked.run += " " + checked.address
	}
	return checked, err
}

// refusal words why a server does not continue the feed, or returns nil if it does. It records a divergence.
func (s *source) refusal(c feedback.Continuity) error {
	theirs := c.Server
	switch c.Judge() {
	case feedback.NoBreak:
	case feedback.BreakOtherSystem:
		return broken("the upstream is another database system than the feed came from")
	case feedback.BreakNotFollowed:
		return protocol.Errorf(protocol.CannotConnectNow,
			"the feed has not followed the upstream to timeline %d yet", theirs.History.Tip())
	case feedback.BreakForked:
		return broken(fmt.Sprintf("the upstream's timeline %d forked at %s, before the feed's end %s",
			theirs.History.Tip(), theirs.History.Fork(c.History), c.End))
	case feedback.BreakDiverged:
		return c.Diverged.Problem
	case feedback.BreakLostWAL:
		found := feedback.Divergence{Problem: forked(fmt.Sprintf(
			"the upstream has lost WAL from before the feed's end %s, on the same timeline", c.End))}
		if theirs.Confirmed > theirs.Flushed {
			found.Overrun = theirs.Confirmed
		}
		return s.diverge(found)
	case feedback.BreakBehind:
		return behind(c.End)
	case feedback.BreakNoSlot:
		return broken(fmt.Sprintf("the feed's upstream slot %q does not exist", s.feed.Slot))
	case feedback.BreakGap:
		return broken(fmt.Sprintf("gap in the feed: it ends at %s, and its upstream slot %q is at %s",
			c.End, s.feed.Slot, theirs.Confirmed))
	}
	return nil
}

func behind(end protocol.LSN) error {
	return protocol.Errorf(protocol.CannotConnectNow, "the upstream's WAL ends before the feed's end %s", end)
}

// broken is the error for a feed that can get no further.
func broken(message string) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "%s", message).
		WithHint("If this is the right upstream, the changes after the feed's end are lost to it. " +
			"Let its consumers drain the spool, then run walrelay resync for each subscriber.")
}
