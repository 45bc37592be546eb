package move

import (
	"context"
	"errors"
	"fmt"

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

// FeedRecovered puts a recovered slot on a feed that covers its position, if it awaits one. That feed has the key of
// the slot's last consumer, or else the key that a stream asks for, which may be nil. The caller has the slot locked.
func (m *Mover) FeedRecovered(ctx context.Context, name protocol.SlotName, asked *catalog.FeedKey) (err error) {
	record := m.Slots.Record(name)
	if !record.AwaitsFeed() {
		return nil
	}
	for _, key := range []*catalog.FeedKey{record.Recovery.Key, asked} {
		if key == nil || key.Database != record.Logical.Database || key.Plugin != record.Logical.Plugin {
			continue
		}
		err = m.feedRecovered(ctx, record, *key)
		if err == nil {
			m.Moves.Note(name, "")
			return nil
		}
	}
	if stays, is := errors.AsType[slots.StaysError](err); is { // The upstream has no such slot to tunnel to.
		err = errors.New(stays.Cause())
	}
	if err == nil {
		return nil
	}
	m.Moves.Note(name, err.Error())
	return slots.AwaitingFeed(name).WithDetail("The last attempt has failed: %v.", err)
}

func (m *Mover) feedRecovered(ctx context.Context, record catalog.Slot, key catalog.FeedKey) error {
	plan := record.Recovery
	key.TwoPhaseAt, key.NoFailover = record.Logical.TwoPhaseSince(), key.NoFailover && !record.Logical.Failover
	conn, err := m.Control.Logical(ctx, key)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := checkPublications(conn.Conn, key); err != nil {
		return err
	}
	endSeeding, err := m.Creator.AwaitTurn(ctx, key, plan.Floor)
	if err != nil {
		return err
	}
	defer endSeeding()
	var pins feeds.Pins
	defer pins.Release()
	share, err := m.Feeds.PinHealthy(ctx, &pins, key)
	if err != nil {
		return err
	}
	if share != nil {
		if err := m.recordRecovered(ctx, record.Name, share, plan.Floor); !errors.Is(err, errStartsLater) {
			return err
		}
	}
	seed := m.Names.FeedSlot(plan.Seed)
	switch left, err := conn.Slots(); { // A promoted standby still shows a slot as synchronized, and can copy it.
	case err != nil:
		return err
	case left[seed].Position == 0 || left[seed].Invalidated:
		return m.Slots.Update(ctx, commit.Local, func(tx *slots.Tx) error {
			tx.Slot(record.Name).Hold(fmt.Sprintf("the primary has lost the slot %s, which kept its changes", seed))
			return nil
		})
	}
	feed, err := m.Creator.Create(ctx, &pins, conn.Conn, key, upkeep.Seed{
		Slot:  seed,
		Place: func(feed *feeds.Feed) (protocol.LSN, error) { return m.beginAt(ctx, conn.Conn, feed, plan.Floor) },
	})
	if err != nil {
		return err
	}
	// The lost relay may have come back for long enough to move its slot. Then the consumer has more to prove.
	return m.recordRecovered(ctx, record.Name, feed.Share(0), feed.Record().Begin)
}

// beginAt advances a new feed's upstream slot to a position, and returns where the feed can begin.
func (m *Mover) beginAt(
	ctx context.Context, conn *upstream.Conn, feed *feeds.Feed, pos protocol.LSN,
) (protocol.LSN, error) {
	if _, err := conn.AdvanceLogicalSlot(ctx, feed.Slot, pos); err != nil {
		return 0, err
	}
	begin, err := m.exactBegin(ctx, conn, feed)
	if stays, is := errors.AsType[slots.StaysError](err); is && stays.Reason == feedback.StayInexact {
		return stays.Until, nil // The relay above has moved the slot there.
	}
	return begin, err
}

// recordRecovered records a recovered slot at a position, on a feed that is pinned.
func (m *Mover) recordRecovered(
	ctx context.Context, name protocol.SlotName, feed *feeds.Share, pos protocol.LSN,
) error {
	return m.Slots.Update(ctx, commit.Local, func(tx *slots.Tx) error {
		if tx.StartOf(feed.Ref()) > pos {
			return errStartsLater
		}
		d := tx.Slot(name)
		plan := *d.Recovery
		plan.Floor, plan.Seed, plan.Key = max(plan.Floor, pos), 0, nil
		d.Flushed, d.Recovery = pos, &plan
		d.Reroute(func(next *catalog.Subscription) {
			next.Route, next.Fork = feed.Ref().Route(), feedback.ForkSince(next.Fork, plan.Timeline, feed.Record().History)
		})
		tx.Log(zap.InfoLevel, "a recovered slot has its feed", slots.Field(name), feed.Field(), zap.Stringer("lsn", pos))
		return nil
	})
}
