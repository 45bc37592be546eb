package attach

import (
	"context"
	"sync"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

var errOtherFeed error = protocol.Fatalf(protocol.AdminShutdown,
	`terminating connection because the setting "synchronized_standby_slots" has changed on the upstream`).
	WithDetail("A slot without failover is served from another feed while that setting names any slot.").
	WithHint("Connect again.")

// NoFailover returns the catalog.FeedKey.NoFailover for a slot without failover.
func (a Attacher) NoFailover() bool {
	return !a.GuardsAll && a.Cluster.WaitsFor().HoldsFailoverSlots(a.Relay)
}

// WhileKeyHolds returns a context that ends once NoFailover is no longer that of the key which a slot's stream asked
// for, if the slot has no failover. stop must be called.
func (a Attacher) WhileKeyHolds(
	ctx context.Context, name protocol.SlotName, noFailover bool,
) (_ context.Context, stop func()) {
	if record := a.Slots.Record(name); a.GuardsAll || record.Logical == nil || record.Logical.Failover {
		return ctx, func() {}
	}
	ctx, end := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for ctx.Err() == nil {
			changed := a.Cluster.SynchronyChanged()
			if a.NoFailover() != noFailover {
				end(errOtherFeed)
			}
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
	})
	return ctx, func() {
		end(nil)
		watcher.Wait()
	}
}

// keyFor returns the key that a slot is to have for a stream that asks for one.
func keyFor(record catalog.Slot, key catalog.FeedKey) catalog.FeedKey {
	key.NoFailover = key.NoFailover && (record.Logical == nil || !record.Logical.Failover)
	return key
}

// makesDo reports whether a slot without failover is on a feed that has the key's content. Such a feed may wait for
// standbys needlessly, which is better than no stream.
func (a Attacher) makesDo(record catalog.Slot, key catalog.FeedKey) bool {
	other := key
	other.NoFailover = !key.NoFailover
	return a.hasKey(record, key) || record.Fed() && !record.Logical.Failover && a.hasKey(record, other)
}
