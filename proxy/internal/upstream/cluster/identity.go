package cluster

import (
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// Identity returns the system identifier, timeline and flush position that the relay presents to its consumers. It is
// zero before the relay has first reached the upstream.
func (c *Cluster) Identity() upstream.Identity {
	if !c.config.Physical {
		record := c.record.Load()
		return upstream.Identity{SystemID: record.SystemID, Timeline: record.Timeline, Flushed: protocol.LSN(c.end.Load())}
	}
	if view := c.wal.View(); view.Started() {
		return upstream.Identity{SystemID: view.SystemID(), Timeline: view.Timeline(), Flushed: view.End()}
	}
	return upstream.Identity{}
}

// Verify makes sure that a replication connection leads to the cluster that the spool
// came from. On any other, LSNs and names mean nothing.
func (c *Cluster) Verify(conn *upstream.Conn) error {
	ours, view := c.Identity(), c.wal.View()
	switch err := c.Diverged(); {
	case err != nil:
		return err
	case ours.SystemID == 0, !c.role.Claimed():
		return errNotReached
	case c.config.Physical:
		return conn.Verify(view.SystemID(), view.History(), view.End())
	}
	theirs, err := conn.Identify()
	if err == nil && theirs.SystemID != ours.SystemID {
		return OtherSystem(c.dialer.Name(), theirs.SystemID, ours.SystemID)
	}
	return err
}

// VerifySession is Verify for an ordinary connection, which can show only its system identifier. The WAL stream
// may take seconds to notice another cluster. A session that cannot ask, as for a lack of rights, passes.
func (c *Cluster) VerifySession(conn *upstream.Conn) error {
	theirs, err := conn.SystemID()
	switch ours, code := c.Identity().SystemID, protocol.CodeOf(err); {
	case code != "" && code != protocol.ConnectionFailure && !protocol.Describe(err).Fatal:
		return nil
	case err == nil && theirs != ours:
		return OtherSystem(c.dialer.Name(), theirs, ours)
	}
	return err
}

// Admit returns an error unless a feed may stream from a server on that timeline now. The WAL stream must follow a
// promotion first, since the slots' positions must lie on the feed's timeline.
func (c *Cluster) Admit(timeline protocol.TimelineID) error {
	ours := c.record.Load().Timeline
	if view := c.wal.View(); c.config.Physical && view.Started() {
		ours = view.History().Tip()
	}
	switch {
	case c.SeeksPrimary():
		return errNoPrimaryYet
	case !c.role.Claimed():
		return errNotReached
	case timeline > ours:
		c.lookWanted.Fire()
		return protocol.Errorf(protocol.CannotConnectNow,
			"the relay has not followed the upstream to timeline %d yet", timeline)
	}
	return nil
}

// NoteHistory records that the relay has checked the upstream's history. changed says that it is a new history, which
// interrupts the streams from the upstream.
func (c *Cluster) NoteHistory(changed bool) {
	if changed {
		c.interrupted.Fire()
	}
	c.progressed.Fire()
}

// Interrupted returns a channel that is closed when streams from the upstream must end, since it may be another
// server or on another timeline now.
func (c *Cluster) Interrupted() <-chan struct{} { return c.interrupted.Next() }

// Progressed returns a channel that is closed when Admit may give another answer.
func (c *Cluster) Progressed() <-chan struct{} { return c.progressed.Next() }

// LookWanted returns a channel that is closed when a feed has seen a timeline that the relay has yet to follow.
func (c *Cluster) LookWanted() <-chan struct{} { return c.lookWanted.Next() }
