package retention

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/wal"
)

// Archive is the tier below the spool. The WAL log's number is zero.
type Archive interface {
	// Enabled reports whether the relay has one. If not, no other method is called.
	Enabled() bool
	// ArchivedWAL and ArchivedFeed return what it has of a log.
	ArchivedWAL(*wal.View) feedback.Spans
	ArchivedFeed(catalog.Feed, *feedlog.Log) feedback.Spans
	// ReceivedBefore returns a position up to which it has only what was received before a time, or zero.
	ReceivedBefore(id feedback.FeedID, limit time.Time) protocol.LSN
	// Forget lets it give up each log before a position. It keeps the map.
	Forget(floors map[feedback.FeedID]protocol.LSN)
}

func (k *Keeper) hasArchive() bool { return k.options.Archive != nil && k.options.Archive.Enabled() }

// tierOf completes what the archive has of a log. Only a routine pass lets more of that expire, since each such step
// is a write to the catalog.
func (k *Keeper) tierOf(id feedback.FeedID, archived feedback.Spans, routine bool) feedback.Tier {
	tier := feedback.Tier{Archived: archived, Expired: k.floors[id]}
	if routine {
		tier.Expired = k.options.Archive.ReceivedBefore(id, clock.Ago(k.config.Load().Archive.Retain))
	}
	return tier
}

// alignWithBlocks moves each feed's planned start back to where a trim can take it, and ends its cold part there.
// Otherwise the next pass would record a shorter one, and an idle relay would write to the archive without end.
func (k *Keeper) alignWithBlocks(starts map[feedback.FeedID]protocol.LSN, cold map[feedback.FeedID]feedback.Spans) {
	for id, spans := range cold {
		feed := k.options.Feeds.Get(id)
		if feed == nil || starts[id] == 0 {
			continue
		}
		_ = feed.WithLog(func(log *feedlog.Log) error {
			view := log.View()
			if floor := log.Floor(min(starts[id], view.End-1)); floor != 0 {
				starts[id] = max(floor, view.Cached)
				cold[id] = spans.Within(feedback.Span{To: starts[id]})
			}
			return nil
		})
		if len(cold[id]) == 0 {
			delete(cold, id)
		}
	}
}

// recordCold durably notes what the logs are going to read from the archive, and then lets that give up the rest.
func (k *Keeper) recordCold(plan feedback.TierPlan) error {
	if !k.hasArchive() {
		return nil
	}
	if !maps.EqualFunc(plan.Cold, k.options.Spool.Cold(), slices.Equal) {
		if err := k.options.Spool.SetCold(plan.Cold); err != nil {
			return err
		}
	}
	k.floors = plan.Floors
	k.options.Archive.Forget(plan.Floors)
	return nil
}

// Evacuate has the spool give up all of a feed's log that the archive has, provided that this reaches at least to a
// position, which it reports. That rids the log of damage. If the archive reaches past the log's end, the log goes on
// from there. The log must have no writer.
func (k *Keeper) Evacuate(ctx context.Context, feed *feeds.Feed, least protocol.LSN) (done bool, err error) {
	done, skipped, err := k.evacuate(ctx, feed, least)
	if skipped && err == nil { // No trim may wait for the store, so this is done without the lock.
		err = feed.WithLog(func(log *feedlog.Log) error { return feed.RecallTail(ctx, log) })
	}
	return done, err
}

// evacuate also reports whether the spool has given up all of the log.
func (k *Keeper) evacuate(ctx context.Context, feed *feeds.Feed, least protocol.LSN) (done, skipped bool, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	err = feed.WithLog(func(log *feedlog.Log) error {
		view := log.View()
		end := k.Archived(feed)
		if end < least || end <= view.Cached {
			return nil
		}
		cold := map[feedback.FeedID]feedback.Spans{}
		maps.Copy(cold, k.options.Spool.Cold())
		cold[feed.ID], done = feedback.Spans{{From: view.Start, To: end}}, true
		if err := k.options.Spool.SetCold(cold); err != nil {
			return err
		}
		if end < view.End {
			return feed.Trim(ctx, log, end)
		}
		skipped = true
		return feed.SkipTo(log, end)
	})
	return done, skipped, err
}

// Archived returns how far the archive has all of a feed's log from the spool's part on, or zero without an archive.
func (k *Keeper) Archived(feed *feeds.Feed) protocol.LSN {
	log := feed.Log()
	if log == nil || !k.hasArchive() {
		return 0
	}
	return feedback.Tier{Archived: k.options.Archive.ArchivedFeed(feed.Record(), log)}.Beyond(log.View().Cached)
}
