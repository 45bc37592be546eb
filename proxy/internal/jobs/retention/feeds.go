package retention

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool"
)

// feedTrimInterval spaces out routine trims of feeds. Each one flushes a memtable.
const feedTrimInterval = 5 * time.Second

// evictionDelay gives paused feeds time to discard their unfinished transactions, for
// which no slot is to blame.
const evictionDelay = 2 * time.Second

// walReserve returns the part of the limit that feeds leave for WAL.
func (k *Keeper) walReserve() uint64 {
	if !k.spool.WAL().View().Started() {
		return 0
	}
	return k.limit / 4
}

// passFeeds runs after WAL has been trimmed, so feeds are the last to give up spool.retain.
func (k *Keeper) passFeeds() (err error) {
	limit := k.Feeds.limit(k.limit - min(k.limit, max(k.spool.WAL().Size(), k.walReserve())))
	// WAL that holds more than its share does not stop feeds that are within theirs.
	limit = max(limit, k.limit/4)
	if over := k.feeds.Size() > limit; over || time.Since(k.feedsTrimmed) >= feedTrimInterval {
		k.feedsTrimmed = time.Now()
		for _, feed := range k.feeds.List() {
			err = errors.Join(err, k.trimFeed(feed, over))
		}
	}
	full := k.feeds.Size() > limit
	if wasFull := k.Feeds.full.Swap(full); !wasFull {
		k.feedsFilled = time.Now()
	}
	if full && k.config.Load().WhenFull == config.Evict && time.Since(k.feedsFilled) >= evictionDelay {
		k.feedsFilled = time.Now()
		return errors.Join(err, k.evictFromLargestFeed())
	}
	return err
}

func (k *Keeper) trimFeed(feed *feeds.Feed, over bool) error {
	return feed.WithLog(func(log *spool.FeedLog) (err error) {
		wanted := protocol.MaxLSN
		if !over {
			if wanted, err = log.ReceivedBefore(clock.Ago(k.config.Load().Retain)); err != nil {
				return err
			}
		}
		return k.slots.WhileTrimmingFeed(feed.ID, func(needed, restorable protocol.LSN) error {
			if needed == 0 && feed.Record().KeepUntil.IsZero() {
				return nil // It is about to get its first slot, or to be deleted.
			}
			if restorable != 0 && !over {
				wanted = min(wanted, restorable)
			}
			return feed.Trim(log, min(wanted, cmp.Or(needed, wanted)))
		})
	})
}

func (k *Keeper) evictFromLargestFeed() error {
	all := k.feeds.List()
	if err := k.slots.Store(); err != nil || len(all) == 0 {
		return err
	}
	return k.slots.EvictFromFeed(slices.MaxFunc(all, func(a, b *feeds.Feed) int { return cmp.Compare(a.Size(), b.Size()) }).ID)
}
