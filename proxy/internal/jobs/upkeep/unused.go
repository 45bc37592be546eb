package upkeep

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
)

// feedFilter chooses feeds.
type feedFilter func(*feeds.Feed) bool

func anyFeed(*feeds.Feed) bool { return true }

func inDatabase(database string) feedFilter {
	return func(feed *feeds.Feed) bool { return feed.Key().Database == database }
}

// unused returns the chosen feeds that no live slot needs and that keep an upstream slot, those that matter least
// first.
func (k *Keeper) unused(chosen feedFilter) (sorted []*feeds.Feed) {
	byID, described := map[feedback.FeedID]*feeds.Feed{}, []feedback.UnusedFeed{}
	for _, feed := range k.Feeds.Receiving() {
		if time.Now().Before(feed.Record().KeepUntil) && k.life(feed).Unused() && chosen(feed) {
			byID[feed.ID] = feed
			described = append(described, feedback.UnusedFeed{ID: feed.ID, LastDrop: k.lastDrop(feed)})
		}
	}
	feedback.SortByWorth(described)
	for _, feed := range described {
		sorted = append(sorted, byID[feed.ID])
	}
	return sorted
}

// forgetOldest stops keeping the oldest log that is kept only so that slots can be rewound, and returns its feed. It
// returns nil if there is none.
func (k *Keeper) forgetOldest() *feeds.Feed {
	for _, feed := range k.Feeds.List() {
		life := k.life(feed)
		remembered := life.Remembered
		life.Remembered = false
		if !remembered || life.Next() != feedback.FeedDelete {
			continue
		}
		if err := feed.Store(func(r *catalog.Feed) { r.Handovers = nil }); err == nil {
			k.Log.Info("giving up the log of a feed whose slots have gone on, to make room for another", feed.Field())
			return feed
		}
	}
	return nil
}

// lastDrop returns when the last slot was dropped that could be restored onto a feed, or zero if there is none.
func (k *Keeper) lastDrop(feed *feeds.Feed) (last time.Time) {
	for _, s := range k.Slots.Dropped() {
		if s.Logical != nil && s.Logical.Feed == feed.ID && s.DroppedAt.After(last) {
			last = s.DroppedAt
		}
	}
	return last
}

// leaving returns the chosen feeds that are about to lose their upstream slots. It leaves out a feed that a job has
// pinned, as a new one is, and a feed whose slot could not be dropped.
func (k *Keeper) leaving(chosen feedFilter) []*feeds.Feed {
	return slices.DeleteFunc(k.Feeds.List(), func(feed *feeds.Feed) bool {
		life := k.life(feed)
		stuck := life.Phase == feedback.FeedRetiring && feed.Status().Problem != nil
		return !life.Leaving() || feed.Pinned() || stuck || !chosen(feed)
	})
}

// giveUp stops keeping an unused feed, so that Run retires it, and forgets the dropped slots that it was kept for. It
// leaves a feed that has come into use, or that a job has.
func (k *Keeper) giveUp(ctx context.Context, feed *feeds.Feed, why string) (done bool, err error) {
	unlock := feed.TryLock()
	if unlock == nil {
		return false, nil
	}
	defer unlock()
	life := k.life(feed)
	if !life.Unused() {
		return false, nil
	}
	// Without the mirror the feed could not be retired, and its dropped slots would be lost for nothing.
	if err := k.secure(ctx, feed, life.Use); err != nil {
		return false, err
	}
	var lost []string
	err = k.Slots.Update(ctx, commit.Local, func(tx *slots.Tx) error {
		for _, s := range tx.Dropped() {
			if s.Logical != nil && s.Logical.Feed == feed.ID {
				lost = append(lost, string(s.Name))
				tx.ForgetDropped(s)
				tx.Audit(audit.Relay.Entry(s.Name, audit.GiveUp,
					"gave up the slot that was dropped at %s, with its feed %s, because %s",
					max(s.Flushed, s.Replayed), feed.Slot, why))
			}
		}
		return nil
	})
	if err == nil {
		err = feed.KeepUntil(time.Time{})
	}
	if err != nil {
		return false, err
	}
	k.Log.Warn("giving up a feed that no slot uses", feed.Field(), zap.String("cause", why),
		zap.Strings("no_longer_restorable", lost))
	return true, nil
}
