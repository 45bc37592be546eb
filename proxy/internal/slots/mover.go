package slots

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

const (
	// moveRetry is the pause after a step has failed, and keepRetry that after the
	// upstream gave a reason to keep an original.
	moveRetry = time.Second
	keepRetry = 10 * time.Second
	// markRetry is how often the relay looks whether a slot that it left on the upstream still exists.
	markRetry = time.Minute
	// moveInterval is how often it looks for a step that is due. Once no command and no step
	// has come for quietAfter, it looks every quietInterval, as each look wakes an idle process.
	moveInterval              = 250 * time.Millisecond
	quietAfter, quietInterval = 10 * time.Second, 2 * time.Second
)

// Move carries takeovers and releases forward, also those that a crash interrupted, and
// tends the feeds, until ctx ends.
func (r *Registry) Move(ctx context.Context) {
	var tendAt time.Time
	for active := time.Now(); ; {
		for _, name := range r.due() {
			active = time.Now()
			if r.moving.Acquire(ctx, 1) != nil {
				return
			}
			r.step(ctx, name)
			r.moving.Release(1)
		}
		if !time.Now().Before(tendAt) && r.moving.Acquire(ctx, 1) == nil {
			if err := r.tendFeeds(ctx); err != nil {
				r.Log.Debug("could not tend the feeds", zap.Error(err)) // Each shows its own problem.
				tendAt = time.Now().Add(keepRetry / 2)
			}
			r.moving.Release(1)
		}
		interval := moveInterval
		if time.Since(active) > quietAfter {
			interval = quietInterval
		}
		select {
		case <-time.After(interval):
		case <-r.moveWake:
			active = time.Now()
		case <-ctx.Done():
			return
		}
	}
}

// WhileMoving calls change while no slot moves and no feed begins or ends.
func (r *Registry) WhileMoving(ctx context.Context, change func() error) error {
	if err := r.moving.Acquire(ctx, 1); err != nil {
		return context.Cause(ctx)
	}
	defer r.moving.Release(1)
	return change()
}

// due returns the slots that are ready for their next step.
func (r *Registry) due() (names []protocol.SlotName) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	for name, s := range r.slots {
		always := s.Phase == spool.SlotReleasing || s.Phase == spool.SlotDropping || s.Phase == spool.SlotUpstream
		if (always || r.protectedLocked(s)) && !now.Before(s.retryAt) {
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
	case spool.SlotUpstream:
		pause = markRetry
		r.checkCreated(ctx, record)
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

// dial connects to the upstream for a physical slot's move.
func (r *Registry) dial(ctx context.Context) (*upstream.Conn, error) {
	return r.dialWith(ctx, r.Dialer)
}

func (r *Registry) dialWith(ctx context.Context, dialer *upstream.Dialer) (*upstream.Conn, error) {
	conn, err := dialer.Dial(ctx, upstream.ForControl)
	if err != nil {
		return nil, err
	}
	if err := r.Receiver.Verify(conn); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// dialLogical connects to the upstream for a logical slot's move.
func (r *Registry) dialLogical(ctx context.Context, key spool.FeedKey) (*upstream.Conn, error) {
	return r.dialWith(ctx, r.Feeds.ControlDialer(key))
}
