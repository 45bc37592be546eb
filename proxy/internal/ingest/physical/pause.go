package physical

import (
	"cmp"
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// pausedInterval is how often a paused receiver looks for a change of the horizon.
	pausedInterval = time.Second
	// pausedCheckInterval is how often it checks the upstream, unless a feed waits for that.
	pausedCheckInterval = maxBackoff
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
		r.noteFailure(cmp.Or(halt, full))
		if fired(asked) || time.Since(checkedAt) >= pausedCheckInterval {
			asked, checkedAt = r.lookSoon.Next(), time.Now()
			err := r.checkWhilePaused(ctx)
			if _, halted := errors.AsType[haltError](err); halted || err == nil {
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

func fired(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// checkWhilePaused does all that comes before a stream, and takes in no WAL.
func (r *Receiver) checkWhilePaused(ctx context.Context) error {
	if !r.wal.View().Started() {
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
	view := r.wal.View()
	switch err = r.probe(conn, view); {
	case err == nil:
		r.update(func(s *Status) { s.DeadEnd = nil })
		r.storeShortfall()
	case protocol.CodeOf(err) == protocol.UndefinedFile:
		return r.gap(view, err)
	}
	return err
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
