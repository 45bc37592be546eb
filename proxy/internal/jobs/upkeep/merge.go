package upkeep

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
)

const (
	// mergePatience is how long a feed may take to come level with one that it is to replace.
	mergePatience = 200 * time.Millisecond
	// mergeSlack is how much later a merge may make a delayed slot.
	mergeSlack = 50 * time.Millisecond
)

var errMergeHarms = errors.New("the merge would no longer be harmless")

// survivorFor returns a feed with the same key that a feed is to be merged into, or nil.
func (k *Keeper) survivorFor(feed *feeds.Feed) *feeds.Feed {
	if record := feed.Record(); record.Phase != feedback.FeedReceiving || record.Parked || !feed.Plain() {
		return nil
	}
	for _, share := range k.Feeds.Healthy(feed.Key()) {
		other := share.Feed
		if other == feed || !other.Plain() {
			continue
		}
		needs := k.Claims.Needs()
		merge := feedback.Merge{
			Feed: feed.ID, Other: other.ID,
			ByOther: k.replacement(other, feed, needs), ByFeed: k.replacement(feed, other, needs),
		}
		if merge.GivesWay() {
			return other
		}
	}
	return nil
}

// caughtUpSurvivor is survivorFor, if the survivor also comes level with the feed within a moment.
func (k *Keeper) caughtUpSurvivor(ctx context.Context, feed *feeds.Feed) *feeds.Feed {
	survivor := k.survivorFor(feed)
	if survivor == nil {
		return nil
	}
	if _, end := feed.Range(); !survivor.Reaches(ctx, end, mergePatience) {
		return nil
	}
	return survivor
}

// replacement describes how well the survivor could replace a feed.
func (k *Keeper) replacement(survivor, feed *feeds.Feed, needs slots.Needs) feedback.Replacement {
	start, _ := feed.Range()
	return feedback.Replacement{
		Survivor: survivor.Cover(), Ack: k.Ack,
		Continues: survivor.Continues(feed) && survivor.Key().TwoPhaseAt >= feed.Key().TwoPhaseAt,
		Start:     start, Needed: needs[feed.ID].Oldest, Restorable: needs[feed.ID].Restorable,
		RestartsDelay: slices.ContainsFunc(k.Claims.DelayedOn(feed.ID), func(pos protocol.LSN) bool {
			onSurvivor, onFeed := receivedAt(survivor, pos), receivedAt(feed, pos)
			return !onFeed.IsZero() && onSurvivor.Sub(onFeed) > mergeSlack
		}),
	}
}

// receivedAt returns when a feed received a position, or zero if it cannot tell.
func receivedAt(feed *feeds.Feed, pos protocol.LSN) (received time.Time) {
	_ = feed.WithLog(func(log *feedlog.Log) error {
		at, err := log.ReceivedAt(pos)
		if err == nil {
			received = at
		}
		return err
	})
	return received
}

// merge points the routes over a feed, which is locked, at the survivor, and stops the feed.
// It does nothing if that is no longer harmless.
func (k *Keeper) merge(ctx context.Context, feed, survivor *feeds.Feed) error {
	var pins feeds.Pins
	defer pins.Release()
	pinned := pins.TryAdd(survivor)
	if !pinned || feed.Record().Phase != feedback.FeedReceiving || survivor.Record().Parked ||
		!feed.Plain() || !survivor.Plain() {
		return nil
	}
	replacement := k.replacement(survivor, feed, k.Claims.Needs())
	if !replacement.Harmless() {
		return nil
	}
	if keep := feed.Record().KeepUntil; keep.After(survivor.Record().KeepUntil) {
		if err := survivor.KeepUntil(keep); err != nil {
			return err
		}
	}
	err := k.Slots.Update(ctx, commit.Local, func(tx *slots.Tx) error {
		// A trim of the survivor may have begun since.
		replacement.Survivor.Start = tx.Start(survivor.ID)
		if !replacement.Harmless() {
			return errMergeHarms
		}
		reroute(tx, feed.ID, survivor.ID)
		tx.Log(zap.InfoLevel, "merging a feed into another with the same key",
			feed.Field(), zap.String("into", string(survivor.Slot)))
		return nil
	})
	if errors.Is(err, errMergeHarms) {
		return nil
	}
	if err != nil {
		return err
	}
	return k.stop(feed)
}

// reroute puts one feed in the place of another, in all slots and all dropped slots.
func reroute(tx *slots.Tx, old, by feedback.FeedID) {
	uses := func(s catalog.Slot) bool { return s.Fed() && slices.Contains(s.Feeds(), old) }
	for _, d := range tx.Where(uses) {
		d.Reroute(func(next *catalog.Subscription) { next.ReplaceFeed(old, by) })
	}
	for _, s := range tx.Dropped() {
		if uses(s.Slot) {
			s.Logical = new(*s.Logical)
			s.Logical.ReplaceFeed(old, by)
			tx.PutDropped(s)
		}
	}
}
