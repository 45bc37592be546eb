// Package present waits for the relay to catch up with the upstream's present, where a command depends on that.
package present

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// patience is how long a wait for a feed lasts, and how long one for the failover guard goes unremarked.
const patience = 3 * time.Second

// Waiter is safe for concurrent use.
type Waiter struct {
	Control *cluster.Control
	Guard   *guard.Guard
	Log     *zap.Logger
}

// AwaitSafe returns once the failover guard has passed all that the upstream has now. A new slot's
// snapshot must wait for that, or a table copy could have rows that a promotion loses.
func (w Waiter) AwaitSafe(ctx context.Context, database string) error {
	if w.Guard.State().Position == protocol.MaxLSN {
		return nil
	}
	conn, err := w.Control.Logical(ctx, catalog.FeedKey{Database: database})
	if err != nil {
		return err
	}
	identity, err := conn.Identify()
	conn.Close()
	if err != nil {
		return err
	}
	return w.AwaitGuard(ctx, identity.Timeline, identity.Flushed)
}

// AwaitGuard returns once the failover guard has passed a position of that timeline.
func (w Waiter) AwaitGuard(ctx context.Context, timeline protocol.TimelineID, pos protocol.LSN) error {
	warning := time.After(patience)
	for {
		changed, state := w.Guard.Changed(), w.Guard.State()
		if state.History != nil && state.History.Tip() > timeline {
			return slots.ErrForked
		}
		if state.Position >= pos {
			return nil
		}
		select {
		case <-changed:
		case <-warning:
			w.Log.Warn("a logical slot waits for the failover guard before it can start",
				zap.String("waiting_for", string(state.Holder)))
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// AwaitShare waits a moment for a share of a feed, which may be nil, to have all that has committed. It reports
// whether a transaction had not ended by then. Without the upstream it does neither.
func (w Waiter) AwaitShare(ctx context.Context, feed *feeds.Share, xid protocol.XID) (running bool) {
	if feed == nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	conn, err := w.Control.Logical(ctx, catalog.FeedKey{Database: feed.Key().Database})
	if err != nil {
		return false
	}
	defer conn.Close()
	running, _ = conn.Running(xid)
	if identity, err := conn.Identify(); err == nil && !running {
		feed.Await(ctx, identity.Flushed)
	}
	return running
}
