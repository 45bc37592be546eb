package receiver

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// pausedInterval is how often a paused receiver looks for a change of the horizon.
const pausedInterval = time.Second

// awaitRoom returns once the spool may grow, or ctx ends. Meanwhile it lets go of xmins
// as consumers do, since the slot that filled the spool is likely to be abandoned.
func (r *Receiver) awaitRoom(ctx context.Context) {
	var sent *protocol.Horizon
	for full := r.Room.Full(); full != nil && ctx.Err() == nil; full = r.Room.Full() {
		r.noteFailure(full)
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

func (r *Receiver) leaveHorizon(ctx context.Context, horizon protocol.Horizon) error {
	conn, err := r.Dialer.Dial(ctx, upstream.ForControl)
	if err != nil {
		return err
	}
	defer conn.Close()
	view := r.wal.View()
	if err := conn.Verify(view.SystemID(), view.History(), view.End()); err != nil {
		return err
	}
	if err := r.Tenure.Claim(ctx, r.Dialer, conn); err != nil {
		return err
	}
	return conn.VisitSlot(r.Dialer.Name(), &horizon)
}
