// Package attach gives a consumer its slot. On the way it takes the slot over
// from the upstream, or moves it to a feed with the consumer's key.
package attach

import (
	"context"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/jobs/move"
	"github.com/walrelay/walrelay/proxy/internal/jobs/rekey"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Attacher is safe for concurrent use. A stream whose slot needs no job takes no lock, and so waits for none.
type Attacher struct {
	// TakeOver is upstream.take_over.
	TakeOver bool
	// GuardsAll says that the relay is set up to carry every feed over a failover, whatever its slots ask for.
	GuardsAll bool
	// Guard has that effect too, while it waits for any standby.
	Guard *guard.Guard
	// Relay is the relay's name.
	Relay   protocol.SlotName
	Cluster *cluster.Cluster
	Log     *zap.Logger
	Names   slots.Names
	Slots   *slots.Table
	Feeds   *feeds.Set
	Mover   *move.Mover
	Changer *rekey.Changer
}

// Physical begins a stream, whose timeline must be given. It takes over a slot that
// only the upstream has, or else fails with slots.ErrNotHere if that is turned off.
func (a Attacher) Physical(
	ctx context.Context, client *slots.Client, start protocol.StartPhysical,
) (*slots.Lease, error) {
	switch _, here := a.Slots.Find(start.Slot); {
	case start.Slot == "":
	case a.Names.Owns(start.Slot):
		return nil, slots.OwnSlot(start.Slot)
	case here:
	case start.Slot.Validate() != nil:
		return nil, slots.Missing(start.Slot)
	case !a.TakeOver:
		return nil, slots.Stays(feedback.StayTakeOverOff, nil)
	default:
		if err := a.Mover.TakeOverPhysical(ctx, start); err != nil {
			return nil, err
		}
	}
	return a.Slots.LeasePhysical(client, start)
}

// CheckTakeOver returns a slots.StaysError if no logical slot of that name could move into the relay.
func (a Attacher) CheckTakeOver(name protocol.SlotName) error {
	switch invalid := name.Validate(); {
	case name.TableSync():
		return slots.Stays(feedback.StayTableCopy, nil)
	case !a.TakeOver:
		return slots.Stays(feedback.StayTakeOverOff, nil)
	case invalid != nil:
		return slots.Stays(feedback.StayUnusable, invalid)
	}
	return nil
}

// Logical begins a stream with that key, which asks for start, and returns once a feed has the key. It takes
// over a slot that only the upstream has. If the slot is to stay there, it fails with slots.ErrNotHere.
func (a Attacher) Logical(
	ctx context.Context, client *slots.Client, name protocol.SlotName, key catalog.FeedKey, start protocol.LSN,
) (*slots.Lease, error) {
	if a.Names.Owns(name) {
		return nil, slots.OwnSlot(name)
	}
	if a.isReady(name, key) {
		lease, err := a.Slots.LeaseLogical(ctx, client, name, key)
		// Another stream may have come, changed the key, and gone. Or a release may have begun.
		if err != nil || a.isReady(name, key) {
			return lease, err
		}
		lease.Close()
	}
	unlock, err := a.Slots.Lock(ctx, name)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if _, here := a.Slots.Find(name); !here {
		if err := a.Mover.TakeOverLogical(ctx, name, key, start); err != nil {
			return nil, err
		}
	}
	if err := a.Mover.FeedRecovered(ctx, name, &key); err != nil {
		return nil, err
	}
	lease, err := a.Slots.LeaseLogical(ctx, client, name, key)
	if err != nil || a.hasKey(a.Slots.Record(name), key) {
		return lease, err
	}
	if err := a.Changer.Change(ctx, name, keyFor(a.Slots.Record(name), key), []protocol.LSN{start}); err != nil {
		if !a.makesDo(a.Slots.Record(name), key) {
			lease.Close()
			return nil, err
		}
		a.Log.Warn("a slot without failover cannot move to another feed, and tries again at its next stream",
			slots.Field(name), zap.Error(err))
	}
	return lease, nil
}

// Place gives a slot a key, and advances it to the first of some positions from which the relay has exactly what a
// direct slot would send. Without such a position it goes to the present. It returns where the slot then stands.
// This is for the slot of a new feed in a relay downstream, which serves the older backlog from a feed of its own.
func (a Attacher) Place(
	ctx context.Context, client *slots.Client, name protocol.SlotName, key catalog.FeedKey, wanted []protocol.LSN,
) (protocol.LSN, error) {
	unlock, err := a.Slots.Lock(ctx, name)
	if err != nil {
		return 0, err
	}
	defer unlock()
	lease, err := a.Slots.LeaseLogical(ctx, client, name, key)
	if err != nil {
		return 0, err
	}
	defer lease.Close()
	// The other relay has yet to say whether the slot is for failover.
	if record := a.Slots.Record(name); !a.makesDo(record, key) {
		key.NoFailover = record.Fed() && a.Feeds.Get(record.Logical.Feed).Key().NoFailover
		if err := a.Changer.Change(ctx, name, keyFor(record, key), wanted); err != nil {
			return 0, err
		}
	}
	return lease.PassLegs(ctx)
}

// isReady reports whether a stream can begin without the slot's lock. During a release it
// cannot, since no stream may begin while the slot is being handed over.
func (a Attacher) isReady(name protocol.SlotName, key catalog.FeedKey) bool {
	record := a.Slots.Record(name)
	return record.Phase != feedback.SlotReleasing && a.hasKey(record, key)
}

func (a Attacher) hasKey(record catalog.Slot, key catalog.FeedKey) bool {
	if !record.Fed() {
		return false
	}
	feed := a.Feeds.Share(record.Logical.Last())
	// A salvaged feed stands in for any options, as it does on a leg.
	return feed != nil && (feed.Serves(keyFor(record, key)) ||
		feed.Record().Salvage != nil && feed.Key().SamePublications(key))
}
