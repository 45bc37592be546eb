package physical

import (
	"cmp"
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
)

const (
	// pausedInterval is how often a paused receiver looks for a change of the horizon.
	pausedInterval = time.Second
	// pausedCheckInterval is how often it checks the upstream, unless a feed waits for that.
	pausedCheckInterval = ingest.MaxBackoff
)

// awaitRoom returns once the spool may grow, or ctx ends. Meanwhile it lets go of xmins
// as consumers do, since the slot that filled the spool is likely to be abandoned. It also
// goes on checking the upstream, since feeds cannot follow a promotion before it has.
func (r *Receiver) awaitRoom(ctx context.Context) {
	var (
		sent *protocol.Horizon
		// halt is the result of the last check that had one.
		halt      error
		checkedAt time.Time
		asked     <-chan struct{}
	)
	for full := r.Room.Full(); full != nil && ctx.Err() == nil; full = r.Room.Full() {
		_ = r.failed(cmp.Or(halt, full)) // Neither of the two ends the relay.
		if notify.Fired(asked) || time.Since(checkedAt) >= pausedCheckInterval {
			asked, checkedAt = r.Cluster.LookWanted(), time.Now()
			err := r.checkWhilePaused(ctx)
			if err == nil || cluster.Halts(err) {
				halt = err
			} else {
				r.Log.Debug("could not check the upstream while paused", zap.Error(err))
			}
		}
		if want := r.Claims.Summary().Horizon(); sent == nil || *sent != want {
			if err := r.leaveHorizon(ctx, want); err != nil {
				r.Log.Debug("could not report xmin while paused", zap.Error(err))
			} else {
				sent = &want
			}
		}
		waiting, cancel := context.WithTimeout(ctx, pausedInterval)
		r.Room.Wait(waiting)
		cancel()
	}
}

// checkWhilePaused does all that comes before a stream, and takes in no WAL.
func (r *Receiver) checkWhilePaused(ctx context.Context) error {
	if !r.WAL.View().Started() {
		return nil
	}
	conn, err := r.Dialer.Dial(ctx, upstream.ForControl)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := r.check(ctx, conn); err != nil {
		return err
	}
	err = r.checker.probe(conn, r.WAL.View())
	switch {
	case err == nil:
		r.Cluster.NoteContinues(feedback.StreamPaused)
	case protocol.CodeOf(err) == protocol.UndefinedFile:
		return r.checker.gap(err)
	}
	return err
}

// leaveHorizon puts a horizon on the upstream slot, on a connection that streams only for a moment.
func (r *Receiver) leaveHorizon(ctx context.Context, horizon protocol.Horizon) error {
	conn, err := r.Dialer.Dial(ctx, upstream.ForControl)
	if err != nil {
		return err
	}
	defer conn.Close()
	view := r.WAL.View()
	if err := conn.Verify(view.SystemID(), view.History(), view.End()); err != nil {
		return err
	}
	if err := r.Cluster.Claim(ctx, conn); err != nil {
		return err
	}
	return conn.VisitSlot(r.Dialer.Name(), &horizon)
}
