package control

import (
	"context"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/wal"
)

const (
	// askTimeout is how long each of the upstream's hosts gets to say how far its WAL reaches.
	askTimeout = 3 * time.Second
	// catchUpPatience is how long a fetch waits for a spool that does not grow. It outlasts the longest pause between two
	// attempts to reconnect to the upstream.
	catchUpPatience = 7 * time.Second
	// catchUpInterval is how often a fetch that waits for the spool looks at the state of the WAL connection.
	catchUpInterval = 250 * time.Millisecond
)

const allowIncompleteHint = "To end the recovery with the WAL that there is, or at a target within it, " +
	"add --allow-incomplete to restore_command."

// walEnd is how far a server's WAL reaches. It is zero if that is not known.
type walEnd struct {
	timeline protocol.TimelineID
	lsn      protocol.LSN
}

// askUpstream returns the furthest end of WAL among the hosts of upstream.conninfo that belong to the spool's cluster.
// A host that is down is no error, since that is when recoveries are run. A host that is up and refuses to answer gives
// the refusal.
func (h *Host) askUpstream(ctx context.Context, view *wal.View) (end walEnd, refusal error) {
	settings, _ := h.Settings()
	dialer, err := upstream.NewDialer(settings.Upstream.Conninfo, h.Name)
	if err != nil {
		return end, err
	}
	for _, host := range dialer.Hosts() {
		identity, err := identify(ctx, host)
		switch code := protocol.CodeOf(err); {
		case err == nil && identity.SystemID == view.SystemID() && identity.Timeline >= max(view.Timeline(), end.timeline):
			if identity.Timeline > end.timeline || identity.Flushed > end.lsn {
				end = walEnd{timeline: identity.Timeline, lsn: identity.Flushed}
			}
		case err == nil, code == "",
			code == protocol.ConnectionFailure, code == protocol.CannotConnectNow, code == protocol.AdminShutdown:
		default:
			refusal = err
		}
	}
	return end, refusal
}

func identify(ctx context.Context, host *upstream.Dialer) (upstream.Identity, error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	conn, err := host.Dial(ctx, upstream.ForControl)
	if err != nil {
		return upstream.Identity{}, err
	}
	defer conn.Close()
	return conn.Identify()
}

// catchUp waits until the spool has all the WAL that is known to exist, or until enough returns true. If the spool
// cannot get there, shortfall says why its end must not pass for the end of the WAL.
func (a walFiles) catchUp(ctx context.Context, enough func(*wal.View) bool) (shortfall, err error) {
	if a.behind != nil || a.ask == nil {
		return a.behind, nil
	}
	known := a.upstream().UpstreamEnd
	asked, refusal := a.ask(ctx, a.wal.View())
	for grown := time.Now(); ctx.Err() == nil; {
		status, view := a.upstream(), a.wal.View()
		known = min(known, status.UpstreamEnd) // A timeline fork can move the upstream's end back.
		goal := known
		if asked.timeline >= view.Timeline() {
			goal = max(known, asked.lsn)
		}
		streaming := status.State == feedback.StreamRunning
		switch {
		case enough(view):
			return nil, nil
		case status.State == feedback.StreamPaused, status.State == feedback.StreamHalted:
			return notTheEnd(view, "The relay is %s: %s.", status.State, status.Problem.Message), nil
		case status.DeadEnd != nil:
			return notTheEnd(view, "The relay has halted, and has not streamed since: %s.", status.DeadEnd.Message), nil
		case refusal != nil && !streaming:
			return notTheEnd(view, "The upstream is running, and does not say how far its WAL reaches: %v.", refusal), nil
		case view.End() >= goal && view.Timeline() >= asked.timeline:
			return nil, nil
		case !streaming && asked == (walEnd{}), time.Since(grown) > catchUpPatience:
			return notTheEnd(view, "The upstream's WAL reaches %s on timeline %d, and is not arriving.",
				goal, max(asked.timeline, view.Timeline())), nil
		}
		select {
		case <-view.Changed():
			grown = time.Now()
		case <-time.After(catchUpInterval):
		case <-ctx.Done():
		}
	}
	return nil, context.Cause(ctx)
}

func notTheEnd(view *wal.View, format string, args ...any) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"the spool's end, %s, is not the end of the WAL", view.End()).
		WithDetail("%s", fmt.Sprintf(format, args...)).
		WithHint("Remove the cause that walrelay status shows, and start the server again. " + allowIncompleteHint)
}

// checkFork refuses to let a recovery end on an old timeline if it could not have found the newest timeline. PostgreSQL
// looks for the newest by counting up to the first history file that is missing.
func (a walFiles) checkFork(view *wal.View, timeline protocol.TimelineID) error {
	for id := timeline + 1; id < view.Timeline(); id++ {
		_, found, err := a.wal.HistoryFile(id)
		if err != nil {
			return err
		}
		if !found {
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"the end of timeline %d is not the end of the WAL", timeline).
				WithDetail("The upstream lacks the history file of timeline %d, "+
					"so PostgreSQL cannot find the latest timeline by itself.", id).
				WithHint("Set recovery_target_timeline to %d. %s", view.Timeline(), allowIncompleteHint)
		}
	}
	return nil
}

func gapBefore(view *wal.View) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"gap in WAL: the segment lies before the spool's start, %s", view.Start()).
		WithDetail("The spool has later WAL, up to %s.", view.End()).
		WithHint("Take the segment from an archive, or use a newer backup. " + allowIncompleteHint)
}
