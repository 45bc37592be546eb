package slots

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// AwaitSafe returns once the guard has passed all that the upstream has now. A new slot's
// snapshot must wait for that, or a table copy could have rows that a promotion loses.
func (r *Registry) AwaitSafe(ctx context.Context, database string) error {
	if r.Guard.State().Position == protocol.MaxLSN {
		return nil
	}
	conn, err := r.dialLogical(ctx, spool.FeedKey{Database: database})
	if err != nil {
		return err
	}
	identity, err := conn.Identify()
	if conn.Close(); err != nil {
		return err
	}
	return r.awaitGuard(ctx, identity.Timeline, identity.Flushed)
}

// awaitGuard returns once the guard has passed a position of that timeline.
func (r *Registry) awaitGuard(ctx context.Context, timeline protocol.TimelineID, pos protocol.LSN) error {
	for warning := time.After(lookTimeout); ; {
		changed, state := r.Guard.Changed(), r.Guard.State()
		if state.History != nil && state.History.Tip() > timeline {
			return ErrForked
		}
		if state.Position >= pos {
			return nil
		}
		select {
		case <-changed:
		case <-warning:
			r.Log.Warn("a logical slot waits for the failover guard before it can start", zap.String("waiting_for", string(state.Holder)))
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}
