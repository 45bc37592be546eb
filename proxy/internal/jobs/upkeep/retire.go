package upkeep

import (
	"context"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
)

// life describes a feed as its life cycle sees it. A feed that has been deleted is in the phase FeedAbsent.
func (k *Keeper) life(feed *feeds.Feed) feedback.FeedLife {
	if k.Feeds.Get(feed.ID) != feed {
		return feedback.FeedLife{}
	}
	record := feed.Record()
	_, end := feed.Range()
	// A parked feed is not kept for a dropped slot, since the upstream is to let go of that slot's WAL.
	kept := time.Now().Before(record.KeepUntil) && !record.Parked
	return feedback.FeedLife{
		Phase: record.Phase, Healthy: feed.Healthy(), Salvaging: record.Salvage != nil && record.Salvage.Running,
		Kept: kept, End: end, Ack: k.Ack, Use: k.Claims.UseOf(feed.ID),
		HandedOn: len(record.Handovers) > 0, Acknowledged: feed.Status().Acknowledged,
		Remembered: time.Now().Before(record.RememberedUntil()), Held: record.HeldAt() != 0,
	}
}

// retire takes a feed, which is locked, as far towards its end as its use allows.
func (k *Keeper) retire(ctx context.Context, feed *feeds.Feed) (err error) {
	for err == nil {
		life := k.life(feed)
		switch life.Next() {
		case feedback.FeedStop:
			err = k.secure(ctx, feed, life.Use)
			if err == nil {
				err = k.stop(feed)
			}
		case feedback.FeedDropSlot:
			err = k.dropSlot(ctx, feed, life.Use)
		case feedback.FeedDelete:
			err = k.Feeds.Delete(feed, feedback.FeedDelete)
		default:
			return nil
		}
	}
	return err
}

// secure makes sure that neither a crash nor the mirror's promotion brings back a slot that needs more of the feed.
func (k *Keeper) secure(ctx context.Context, feed *feeds.Feed, use feedback.FeedUse) error {
	feed.Update(func(s *feeds.Status) { s.Spent = true })
	if err := k.Slots.Update(ctx, commit.Secured, slots.NoChange); err != nil {
		return err
	}
	return k.Mirror.AwaitFeed(ctx, feed.Record(), use.LegsUntil)
}

// stop ends a feed's stream for good.
func (k *Keeper) stop(feed *feeds.Feed) error {
	k.Streams.Stop(feed)
	return feed.Step(feedback.FeedStop, nil)
}

// dropSlot drops the upstream slot of a stopped feed. The feed's log stays.
func (k *Keeper) dropSlot(ctx context.Context, feed *feeds.Feed, use feedback.FeedUse) error {
	err := k.secure(ctx, feed, use)
	if err == nil {
		err = k.dropOnUpstream(ctx, feed)
	}
	if err != nil {
		err = fmt.Errorf("could not drop the feed's upstream slot: %w", err)
		feed.Update(func(s *feeds.Status) { s.Problem = protocol.Describe(err) })
		return err
	}
	feed.Update(func(s *feeds.Status) { s.Problem = nil })
	k.Log.Info("dropped a feed's upstream slot", feed.Field())
	return feed.Step(feedback.FeedDropSlot, nil)
}

func (k *Keeper) dropOnUpstream(ctx context.Context, feed *feeds.Feed) error {
	conn, err := k.Control.Logical(ctx, catalog.FeedKey{Database: feed.Key().Database})
	if protocol.CodeOf(err) == protocol.InvalidCatalogName {
		// The database was dropped with its slots, or renamed. Any other will do.
		conn, err = k.Control.Logical(ctx, catalog.FeedKey{})
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	return conn.DropSlotWhenIdle(ctx, feed.Slot)
}

// Drop ends a feed that no slot needs, without waiting for spool.retain.
func (k *Keeper) Drop(ctx context.Context, feed *feeds.Feed) error {
	unlock, err := feed.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	switch k.life(feed).Phase {
	case feedback.FeedAbsent:
		return nil
	case feedback.FeedSetAside:
		return k.Feeds.Delete(feed, feedback.FeedDelete)
	default:
	}
	if users := k.Claims.SlotsOf(feed.ID); len(users) > 0 {
		return protocol.Errorf(protocol.ObjectInUse, "feed %q is needed by replication slot %q", feed.Slot, users[0]).
			WithHint("Drop or release its slots first.")
	}
	err = k.Slots.Update(ctx, commit.Local, func(tx *slots.Tx) error {
		for _, s := range tx.Dropped() {
			if s.Needs(feed.ID) != 0 {
				tx.ForgetDropped(s)
			}
		}
		return nil
	})
	if err == nil {
		err = feed.Store(func(r *catalog.Feed) { r.KeepUntil, r.Handovers = time.Time{}, nil })
	}
	if err != nil {
		return err
	}
	if err := k.retire(ctx, feed); err != nil {
		return protocol.Describe(err).WithHint("The relay keeps trying.")
	}
	return nil
}
