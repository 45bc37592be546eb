package slots

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// MayTakeOver reports whether a logical slot of that name could move into the relay.
func (r *Registry) MayTakeOver(name protocol.SlotName) bool {
	return r.Config.Upstream.TakeOver && name.Validate() == nil && !name.TableSync()
}

// AttachLogical begins a stream with that key, which asks for start, and returns once a feed has the key.
// It takes over a slot that only the upstream has. If the slot is to stay there, it
// fails with ErrNotHere.
func (r *Registry) AttachLogical(ctx context.Context, client *Client, name protocol.SlotName, key spool.FeedKey, start protocol.LSN) (*Lease, error) {
	if r.Dialer.Owns(name) {
		return nil, ownSlot(name)
	}
	if err := r.awaitKeyChange(ctx, name); err != nil {
		return nil, err
	}
	info, here := r.Find(name)
	if here && info.Phase != spool.SlotReleasing && r.hasKey(info.Slot, key) {
		l, err := r.leaseLogical(client, name, key)
		// Another stream may have come, changed the key, and gone.
		if record, _ := r.record(name); err != nil || r.hasKey(record, key) {
			return l, err
		}
		l.Close()
	}
	if err := r.moving.Acquire(ctx, 1); err != nil {
		return nil, context.Cause(ctx)
	}
	defer r.moving.Release(1)
	defer r.moveWake.Raise()
	if _, here := r.Find(name); !here {
		if err := r.beginLogicalTakeover(ctx, name, key); err != nil {
			return nil, err
		}
	}
	l, err := r.leaseLogical(client, name, key)
	if err != nil {
		return nil, err
	}
	if record, _ := r.record(name); !r.hasKey(record, key) {
		if err := r.changeKeyWithMirror(ctx, record, key, start); err != nil {
			l.Close()
			return nil, err
		}
	}
	return l, nil
}

func (r *Registry) hasKey(record spool.Slot, key spool.FeedKey) bool {
	if !fed(record) {
		return false
	}
	feed := r.Feeds.Get(record.Logical.Feed)
	// A salvaged feed stands in for any options, as it does on a leg.
	return feed != nil && (feed.Serves(key) || feed.Record().Salvage != nil && samePublications(feed.Key(), key))
}

// fed reports whether a slot is served from feeds.
func fed(s spool.Slot) bool { return s.Logical != nil && s.Flushed != 0 }

func (r *Registry) leaseLogical(client *Client, name protocol.SlotName, key spool.FeedKey) (*Lease, error) {
	l := r.newLease(client)
	l.logical, l.key, l.rerouted = true, &key, notify.NewSignal()
	err := r.change(func() error {
		switch s := r.slots[name]; {
		case s == nil || s.Phase.Mark():
			return ErrNotHere
		case s.Logical == nil:
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "cannot use physical replication slot for logical decoding")
		case s.Logical.Database != key.Database:
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q was not created in this database", name)
		}
		if err := l.acquireLocked(name); err != nil {
			return err
		}
		l.gate, l.slot.host = r.gateOf(l.slot.Slot), client.host()
		if client.Peer.IsRelay() { // A copy by one of its consumers does nothing for the others.
			l.slot.host = ""
		}
		return nil
	})
	if err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// beginLogicalTakeover puts a slot on a feed that covers its position. The original
// stays as it is.
func (r *Registry) beginLogicalTakeover(ctx context.Context, name protocol.SlotName, key spool.FeedKey) error {
	mark, _ := r.record(name)
	if mark.Phase == spool.SlotDropping {
		return Missing(name)
	}
	// Whatever keeps the slot from being taken over, the tunnel shows the consumer as PostgreSQL would.
	conn, err := r.dialLogical(ctx, key)
	if err != nil {
		return ErrNotHere
	}
	defer conn.Close()
	original, err := conn.InspectLogicalSlot(name)
	switch {
	case err != nil:
		return err
	case !original.Usable:
		return ErrNotHere
	case original.Active:
		return protocol.Errorf(protocol.ObjectInUse, "replication slot %q is active on the upstream", name)
	// A released slot stays on the upstream until its consumer has streamed from there directly.
	case mark.Phase == spool.SlotReleased && (mark.Twin.Hidden || original.Confirmed <= mark.Twin.Position):
		return ErrNotHere
	}
	// A feed would fail, or on PostgreSQL 18 skip changes whether or not the consumer is there.
	if err := conn.CheckPublications(key.Publications); protocol.CodeOf(err) == protocol.UndefinedObject {
		return ErrNotHere
	}
	if joined, err := r.join(name, key, original); joined || err != nil {
		return err
	}
	feed, err := r.Feeds.Create(ctx, conn, key, feeds.Seed{Slot: name})
	if protocol.CodeOf(err) == protocol.ConfigurationLimitExceeded {
		r.Log.Warn("a slot stays on the upstream, for want of a feed", slotField(name), zap.Error(err))
		return ErrNotHere
	}
	if err != nil {
		return err
	}
	original.Confirmed = feed.Record().Begin
	return r.adopt(name, feed, original)
}

func (r *Registry) join(name protocol.SlotName, key spool.FeedKey, original upstream.LogicalSlot) (joined bool, err error) {
	r.trimMu.RLock()
	defer r.trimMu.RUnlock()
	if feed := r.earliestFeed(key); feed != nil && feed.Cover().Start <= original.Confirmed {
		return true, r.adopt(name, feed, original)
	}
	return false, nil
}

// earliestFeed returns the healthy feed with that key that reaches back furthest, if any.
func (r *Registry) earliestFeed(key spool.FeedKey) (earliest *feeds.Feed) {
	for _, feed := range r.Feeds.Healthy(key) {
		if earliest == nil || feed.Cover().Start < earliest.Cover().Start {
			earliest = feed
		}
	}
	return earliest
}

func (r *Registry) adopt(name protocol.SlotName, feed *feeds.Feed, original upstream.LogicalSlot) error {
	r.Log.Info("taking over a slot from the upstream", slotField(name), feedField(feed), zap.Stringer("lsn", original.Confirmed))
	defer feed.ClaimsChanged()
	s := &slot{Slot: spool.Slot{
		Name: name, Phase: spool.SlotTakingOver, Flushed: original.Confirmed, InactiveSince: time.Now(),
		Logical: &spool.Subscription{Database: feed.Key().Database, Route: feedback.Route{Feed: feed.ID}, Failover: original.Failover, Gate: spool.NewGateID()},
		Twin:    spool.Twin{Position: original.Confirmed},
	}, copier: feedback.Copier{Since: time.Now()}}
	return r.change(func() error {
		mark := r.slots[name]
		if mark == nil || mark.Phase != spool.SlotUpstream && mark.Phase != spool.SlotReleased {
			return r.addLocked(s)
		}
		if mark.Phase == spool.SlotUpstream { // It may have been delayed or paused already.
			s.Logical.Gate = mark.Logical.Gate
		}
		mark.Slot, mark.copier, mark.note, mark.retryAt = s.Slot, s.copier, "", time.Time{}
		return nil
	})
}

// feedProtectsLocked reports whether a logical slot's feed can stand in for its original.
func (r *Registry) feedProtectsLocked(s *slot) bool {
	if !fed(s.Slot) {
		return false
	}
	route := s.Logical.Route
	return r.Feeds.Get(route.Feed).Cover().Protects(route.Needs(route.Feed, s.Flushed), r.Config.Upstream.Ack)
}

// dropLogicalTwin is dropTwin for a logical slot.
func (r *Registry) dropLogicalTwin(ctx context.Context, record spool.Slot) (reason string, err error) {
	conn, err := r.dialLogical(ctx, spool.FeedKey{Database: record.Logical.Database})
	if protocol.CodeOf(err) == protocol.InvalidCatalogName {
		return "", nil // A database takes its slots along.
	}
	if err != nil {
		return "", err
	}
	defer conn.Close()
	twin, err := conn.InspectLogicalSlot(record.Name)
	if err != nil || !twin.Exists {
		return "", err
	}
	if reason := (feedback.Original{Recorded: record.Twin.Position, Current: twin.Confirmed}).ReasonToKeep(); reason != "" {
		return reason, nil
	}
	return "", conn.DropSlot(record.Name)
}

func feedField(feed *feeds.Feed) zap.Field { return zap.String("feed", string(feed.Slot)) }
