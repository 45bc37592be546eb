package receiver

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/beacon"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// watchInterval is how often a relay that takes no WAL looks at its upstream.
const watchInterval = 30 * time.Second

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
		return protocol.Errorf(protocol.CannotConnectNow, "the relay has not reached its upstream yet")
	case r.Config.Physical:
		return conn.Verify(view.SystemID(), view.History(), view.End())
	}
	theirs, err := conn.Identify()
	if err == nil && theirs.SystemID != ours.SystemID {
		return r.otherSystem(theirs.SystemID, ours.SystemID)
	}
	return err
}

func (r *Receiver) otherSystem(theirs, ours protocol.SystemID) error {
	return r.diverged("the upstream is another database system: its identifier is %d, the spool's is %d", theirs, ours)
}

// watch stands in for the stream in a relay that takes no WAL. It keeps the
// upstream's identity and settings, for clients that come during an outage.
func (r *Receiver) watch(ctx context.Context) error {
	if r.wal.View().Started() {
		r.update(func(s *Status) {
			s.Warning = fmt.Sprintf("upstream.physical was true before; drop the slot %q on the upstream, where it holds WAL", r.Dialer.Name())
		})
	}
	for backoff := minBackoff; ; backoff = r.longer(backoff) {
		err := r.onPrimary(ctx, func(ctx context.Context) error {
			for {
				soon := r.lookSoon.Next()
				if err := r.look(ctx); err != nil {
					return err
				}
				r.update(func(s *Status) { s.State, s.Problem = Reachable, nil })
				backoff = minBackoff
				if !beacon.Pause(ctx, watchInterval, soon) {
					return context.Cause(ctx)
				}
			}
		})
		if taken, ok := errors.AsType[nameTakenError](err); ok {
			return taken.error
		}
		if ctx.Err() == nil {
			r.noteFailure(err)
		}
		if !beacon.Pause(ctx, backoff, nil) {
			return nil
		}
	}
}

func (r *Receiver) look(ctx context.Context) error {
	conn, err := r.Dialer.To(upstream.Target{Mode: upstream.Logical}).Dial(ctx, upstream.ForControl)
	if err != nil {
		return err
	}
	defer conn.Close()
	r.update(func(s *Status) { s.Address = conn.RemoteAddr().String() })
	identity, err := conn.Identify()
	if err != nil {
		return err
	}
	record := r.record.Load()
	if record.SystemID != 0 && record.SystemID != identity.SystemID {
		return r.otherSystem(identity.SystemID, record.SystemID)
	}
	if err := r.Tenure.Claim(ctx, r.Dialer, conn); err != nil {
		return err
	}
	if record.Slot == "" {
		if taken, err := conn.OwnSlots(); err != nil {
			return err
		} else if len(taken) > 0 {
			return NameTaken(taken[0])
		}
	}
	if err := errors.Join(checkVersion(conn), r.readSettings(conn)); err != nil {
		return err
	}
	r.upstreamEnd.Store(uint64(identity.Flushed))
	if identity.Timeline < record.Timeline {
		return r.diverged("the upstream is on timeline %d, behind the spool's timeline %d", identity.Timeline, record.Timeline)
	}
	history, err := conn.History(identity.Timeline)
	if err == nil && (record.SystemID == 0 || record.Timeline != identity.Timeline) {
		next := *r.record.Load()
		next.Slot, next.SystemID, next.Timeline = r.Dialer.Name(), identity.SystemID, identity.Timeline
		err = r.store(next)
	}
	if err != nil {
		return err
	}
	return r.track(conn, history)
}

func checkVersion(conn *upstream.Conn) error {
	if major := conn.MajorVersion(); major < 14 {
		return fmt.Errorf("the upstream is PostgreSQL %d, and walrelay needs 14 or later", major)
	}
	return nil
}
