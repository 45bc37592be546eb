package slots

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/receiver"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

const (
	// moveRetry is the pause after a step has failed, and keepRetry that after the
	// upstream gave a reason to keep an original.
	moveRetry = time.Second
	keepRetry = 10 * time.Second
)

// Move carries takeovers and releases forward until ctx ends, also those that a
// crash interrupted.
func (r *Registry) Move(ctx context.Context) {
	ticker := time.NewTicker(moveRetry)
	defer ticker.Stop()
	for {
		for _, name := range r.due() {
			if r.moving.Acquire(ctx, 1) != nil {
				return
			}
			r.step(ctx, name)
			r.moving.Release(1)
		}
		select {
		case <-ticker.C:
		case <-r.moveWake:
		case <-ctx.Done():
			return
		}
	}
}

// due returns the slots that are ready for their next step.
func (r *Registry) due() (names []protocol.SlotName) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	for name, s := range r.slots {
		if (s.Phase == spool.SlotReleasing || s.Phase == spool.SlotDropping || r.protectedLocked(s)) && !now.Before(s.retryAt) {
			names = append(names, name)
		}
	}
	return names
}

func (r *Registry) step(ctx context.Context, name protocol.SlotName) {
	var (
		pause = moveRetry
		note  string
		err   error
	)
	switch record, _ := r.record(name); record.Phase {
	case spool.SlotTakingOver:
		pause = keepRetry
		note, err = r.finishTakeover(ctx, record)
	case spool.SlotReleasing:
		note, err = r.finishRelease(ctx, record)
	case spool.SlotDropping:
		err = r.finishDrop(ctx, record)
	default:
		return
	}
	if err != nil {
		pause, note = moveRetry, err.Error()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.slots[name]
	if s == nil || ctx.Err() != nil {
		return
	}
	if note != "" && note != s.note {
		r.Log.Warn("a slot's move is held up", slotField(name), zap.String("phase", string(s.Phase)), zap.String("cause", note))
	}
	s.note, s.retryAt = note, time.Now().Add(pause)
}

// edit changes a slot durably, if it still exists.
func (r *Registry) edit(name protocol.SlotName, change func(*slot)) error {
	return r.change(func() error {
		s := r.slots[name]
		if s == nil {
			return Missing(name)
		}
		change(s)
		return nil
	})
}

// dial connects to the upstream for a slot's move. LSNs and names mean nothing on a
// server that the spool did not come from.
func (r *Registry) dial(ctx context.Context) (*upstream.Conn, error) {
	conn, err := r.Dialer.Dial(ctx, upstream.ForControl)
	if err != nil {
		return nil, err
	}
	view, status := r.Spool.WAL().View(), r.Receiver.Status()
	switch {
	case !view.Started():
		err = protocol.Errorf(protocol.CannotConnectNow, "the relay has not begun to stream from its upstream")
	case status.State == receiver.Halted:
		err = status.Problem
	default:
		err = conn.Verify(view.SystemID(), view.History(), view.End())
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}
