package physical

import (
	"fmt"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// Identity says which WAL the relay stands for. It is zero before first contact.
func (r *Receiver) Identity() upstream.Identity {
	if !r.Config.Physical {
		record := r.record.Load()
		return upstream.Identity{SystemID: record.SystemID, Timeline: record.Timeline, Flushed: protocol.LSN(r.upstreamEnd.Load())}
	}
	if view := r.wal.View(); view.Started() {
		return upstream.Identity{SystemID: view.SystemID(), Timeline: view.Timeline(), Flushed: view.End()}
	}
	return upstream.Identity{}
}

// Diverged returns an error while the upstream is known not to be the one that the spool came from.
func (r *Receiver) Diverged() error {
	if status := r.Status(); status.State == Halted && status.Problem.Code == protocol.ObjectNotInPrerequisiteState {
		return fmt.Errorf("the relay is halted: %w", status.Problem)
	}
	return nil
}

// Verify makes sure that a replication connection leads to the cluster that the spool
// came from. On any other, LSNs and names mean nothing.
func (r *Receiver) Verify(conn *upstream.Conn) error {
	ours, view := r.Identity(), r.wal.View()
	switch err := r.Diverged(); {
	case err != nil:
		return err
	case ours.SystemID == 0, !r.Tenure.Marked():
		return errNotReached
	case r.Config.Physical:
		return conn.Verify(view.SystemID(), view.History(), view.End())
	}
	theirs, err := conn.Identify()
	if err == nil && theirs.SystemID != ours.SystemID {
		return r.otherSystem(theirs.SystemID, ours.SystemID)
	}
	return err
}

// VerifySession is Verify for an ordinary connection, which can show only its system identifier. The receiver
// may take seconds to notice another cluster. A session that cannot ask, as for a lack of rights, goes by the receiver alone.
func (r *Receiver) VerifySession(conn *upstream.Conn) error {
	theirs, err := conn.SystemID()
	switch ours, code := r.Identity().SystemID, protocol.CodeOf(err); {
	case code != "" && code != protocol.ConnectionFailure && !protocol.Describe(err).Fatal:
		return nil
	case err == nil && theirs != ours:
		return r.otherSystem(theirs, ours)
	}
	return err
}

func checkVersion(conn *upstream.Conn) error {
	if major := conn.MajorVersion(); major < 14 {
		return fmt.Errorf("the upstream is PostgreSQL %d, and walrelay needs 14 or later", major)
	}
	return nil
}
