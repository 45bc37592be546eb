package move

import (
	"context"
	"errors"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

var (
	// errStartsLater says that a feed does not reach back to a slot.
	errStartsLater = errors.New("the feed starts after the slot's position")
	// errInexact says that a slot's backlog may do for its own consumer, but not for others that share a feed.
	errInexact = errors.New("the upstream relay has the slot's backlog only under other publications or options")
)

// TakeOverLogical puts the upstream's slot on a feed with that key that covers its position. The original stays as
// it is. If the slot is to stay on the upstream, it fails with slots.ErrNotHere. The caller has the slot locked.
func (m *Mover) TakeOverLogical(ctx context.Context, name protocol.SlotName, key catalog.FeedKey) error {
	tombstone := m.Slots.Record(name)
	if tombstone.Phase == feedback.SlotDropping {
		return slots.Missing(name)
	}
	// Whatever keeps the slot from being taken over, the tunnel shows the consumer as PostgreSQL would.
	conn, err := m.Control.Logical(ctx, key)
	if err != nil {
		return slots.ErrNotHere
	}
	defer conn.Close()
	original, err := conn.InspectLogicalSlot(name)
	switch {
	case err != nil:
		return err
	case !original.Usable:
		return slots.ErrNotHere
	case original.Active:
		return protocol.Errorf(protocol.ObjectInUse, "replication slot %q is active on the upstream", name)
	case tombstone.Logical != nil && tombstone.Move().StaysUpstream(sightingOf(original)):
		return slots.ErrNotHere
	}
	// A feed would fail, or on PostgreSQL 18 skip changes whether or not the consumer is there.
	if err := conn.CheckPublications(key.Publications); protocol.CodeOf(err) == protocol.UndefinedObject {
		return slots.ErrNotHere
	}

	endSeeding, err := m.Creator.AwaitTurn(ctx, key, original.Confirmed)
	if err != nil {
		return err
	}
	defer endSeeding()
	var pins feeds.Pins
	defer pins.Release()
	if err := m.join(ctx, &pins, name, key, original); !errors.Is(err, errStartsLater) {
		return err
	}
	feed, err := m.Creator.Create(ctx, &pins, conn.Conn, key, upkeep.Seed{
		Slot:  name,
		Place: func(feed *feeds.Feed) (protocol.LSN, error) { return m.exactBegin(ctx, conn.Conn, feed) },
	})
	if protocol.CodeOf(err) == protocol.ConfigurationLimitExceeded || errors.Is(err, errInexact) {
		m.Log.Warn("a slot stays on the upstream, for want of a feed", slots.Field(name), zap.Error(err))
		return slots.ErrNotHere
	}
	if err != nil {
		return err
	}
	original.Confirmed = feed.Record().Begin
	return m.adopt(ctx, name, feed, original)
}

// exactBegin returns where a new feed's upstream slot stands. It fails with errInexact
// if an upstream relay cannot send from there what a direct slot with the feed's key would.
func (m *Mover) exactBegin(ctx context.Context, conn *upstream.Conn, feed *feeds.Feed) (protocol.LSN, error) {
	begin, err := conn.AdvanceLogicalSlot(ctx, feed.Slot, 0)
	if err != nil || !conn.Relay() {
		return begin, err
	}
	exactFrom, err := m.Streams.Place(ctx, feed, []protocol.LSN{begin})
	switch {
	// A relay that is too old to tell sends the same backlog through a tunnel, to every consumer.
	case errors.Is(err, upstream.ErrNotInRelay), protocol.CodeOf(err) == protocol.FeatureNotSupported:
		return begin, nil
	case err == nil && exactFrom > begin:
		return 0, errInexact
	}
	return begin, err
}

// join puts a slot on an existing feed, or fails with errStartsLater.
func (m *Mover) join(
	ctx context.Context, pins *feeds.Pins, name protocol.SlotName, key catalog.FeedKey, original upstream.LogicalSlot,
) error {
	feed, err := m.Feeds.PinHealthy(ctx, pins, key)
	if err != nil {
		return err
	}
	if feed == nil {
		return errStartsLater
	}
	return m.adopt(ctx, name, feed, original)
}

// adopt records a slot at its original's position, on a feed that is pinned.
func (m *Mover) adopt(
	ctx context.Context, name protocol.SlotName, feed *feeds.Feed, original upstream.LogicalSlot,
) error {
	return m.Slots.Update(ctx, commit.Local, func(tx *slots.Tx) error {
		gate := catalog.NewGateID()
		switch tombstone := tx.Slot(name); {
		case tx.Start(feed.ID) > original.Confirmed:
			return errStartsLater
		case tombstone.Phase == feedback.SlotForwarded: // Another client's stream has just been forwarded.
			return slots.ErrNotHere
		case tombstone.Phase == feedback.SlotUpstream: // It may have been delayed or paused already.
			gate = tombstone.Logical.Gate
		}
		d, err := tx.Add(catalog.Slot{
			Name: name, Flushed: original.Confirmed, Namesake: feedback.Namesake{Position: original.Confirmed},
			Logical: &catalog.Subscription{
				Database: feed.Key().Database, Route: feedback.Route{Feed: feed.ID}, Failover: original.Failover, Gate: gate,
			},
		}, feedback.SlotTakeOver)
		if err != nil {
			return err
		}
		d.CreditCopies(true)
		tx.Log(zap.InfoLevel, "taking over a slot from the upstream",
			slots.Field(name), feed.Field(), zap.Stringer("lsn", original.Confirmed))
		return nil
	})
}
