package attach

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/spool/catalog"
)

var errOtherFeed = slots.Reconnect(protocol.Fatalf(protocol.AdminShutdown,
	`terminating connection because the setting "synchronized_standby_slots" has changed on the upstream, `+
		`or failover.wait_for on the relay`).
	WithDetail("A slot without failover is served from another feed while only the former names any slot."))

// NoFailover returns the catalog.FeedKey.NoFailover for a slot without failover.
func (a Attacher) NoFailover() bool {
	return !a.GuardsAll && a.Cluster.WaitsFor().HoldsFailoverSlots(a.Relay) && len(a.Guard.WaitFor().Slots) == 0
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
			changed, applied := a.Cluster.SynchronyChanged(), a.Guard.Applied()
			if a.NoFailover() != noFailover {
				end(errOtherFeed)
			}
			select {
			case <-changed:
			case <-applied:
			case <-ctx.Done():
			}
		}
	})
	return ctx, func() {
		end(nil)
		watcher.Wait()
	}
}

// Alter runs ALTER_REPLICATION_SLOT, or returns slots.ErrNotHere. A slot that gains failover first moves to a feed that
// the upstream's standbys copy, since a promotion may come before its next stream.
func (a Attacher) Alter(ctx context.Context, client *slots.Client, command protocol.AlterSlot) error {
	if slices.ContainsFunc(command.Options, turnsFailoverOn) {
		unlock, err := a.Slots.Lock(ctx, command.Name)
		if err != nil {
			return err
		}
		defer unlock()
		if err := a.moveToFailoverFeed(ctx, client, command.Name); err != nil {
			return err
		}
	}
	return slots.NewCommands(a.Slots).Alter(ctx, client, command)
}

func turnsFailoverOn(option protocol.Option) bool {
	on, _ := option.Boolean() // The command itself refuses a wrong value.
	return on && option.Name == "failover"
}

func (a Attacher) moveToFailoverFeed(ctx context.Context, client *slots.Client, name protocol.SlotName) error {
	record := a.Slots.Record(name)
	if !record.Fed() {
		return nil
	}
	feed := a.Feeds.Share(record.Logical.Last())
	if feed == nil || !feed.Key().NoFailover {
		return nil
	}
	key := feed.Key()
	key.NoFailover, key.TwoPhaseAt = false, record.Logical.TwoPhaseSince()
	lease, err := a.Slots.LeaseLogical(ctx, client, name, key)
	if err != nil {
		return err
	}
	defer lease.Close()
	return a.Changer.Change(ctx, name, key, []protocol.LSN{record.Flushed})
}

// keyFor returns the key that a slot is to have for a stream that asks for one.
func keyFor(record catalog.Slot, key catalog.FeedKey) catalog.FeedKey {
	key.NoFailover = key.NoFailover && (record.Logical == nil || !record.Logical.Failover)
	if record.Logical != nil { // A slot that is two-phase stays so, whatever its streams ask for.
		key.TwoPhaseAt = cmp.Or(record.Logical.TwoPhaseAt, key.TwoPhaseAt)
	}
	return key
}

// makesDo reports whether a slot without failover is on a feed that has the key's content. Such a feed may wait for
// standbys needlessly, which is better than no stream.
func (a Attacher) makesDo(record catalog.Slot, key catalog.FeedKey) bool {
	other := key
	other.NoFailover = !key.NoFailover
	return a.hasKey(record, key) || record.Fed() && !record.Logical.Failover && a.hasKey(record, other)
}
