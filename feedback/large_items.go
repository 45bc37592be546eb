package feedback

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// LargeItems describes the items of a feed's log that may lie outside the size limit. The upstream sends an item only
// whole, and does not say how large it is going to be. So no limit that counted every item could be kept and also let
// every item through.
type LargeItems struct {
	// Open is the bytes on disk of the item that is being received, and of the streamed transactions.
	Open uint64
	// Finished is the bytes on disk of the largest finished item, and FinishedEnd is where that ends. Both are zero
	// unless the item is over DiskBudget.Oversize.
	Finished    uint64
	FinishedEnd protocol.LSN
}

// ItemRoom says how the item that a feed is receiving fits.
type ItemRoom struct {
	// From is the end of the feed's log, where the item begins, and Size is the item's bytes on disk so far.
	From protocol.LSN
	Size uint64
	// Refused says that the item does not fit, so the feed must discard it and stop.
	Refused bool
	// Room is what the limit and the volume would leave the item if the WAL gave up spool.retain.
	Room uint64
}

// WorthRetrying reports whether the room has grown enough since a refusal to have the upstream decode the item again.
// That takes a quarter of what the item had reached, so the work of all attempts is a small multiple of the last one's.
func (r ItemRoom) WorthRetrying(refusal ItemRoom) bool { return r.Room > refusal.Room+refusal.Size/4 }

// Oversize returns the size above which a finished item may lie outside the limit. If every feed had one of that size,
// they would fill half of it.
func (b DiskBudget) Oversize() uint64 { return b.Limit / 2 / uint64(max(1, b.Feeds)) }

// Exempt returns the usage without the large items, as far as the volume can spare room for them, and how each feed's
// open item fits. A feed whose finished item keeps the spool past what it may retain gives that item up early.
// walHeld says that consumers hold the WAL log at its limit.
func (b DiskBudget) Exempt(u SpoolUsage, walHeld bool) (SpoolUsage, map[FeedID]ItemRoom) {
	actual, spare := u.Feeds, b.Spare
	u.Feeds = slices.Clone(actual)
	exempt := func(feed *FeedUsage, bytes uint64) {
		bytes = min(bytes, feed.Size, spare)
		feed.Size, spare = feed.Size-bytes, spare-bytes
	}
	var total, open uint64
	largest := 0
	for i, feed := range actual {
		total, open = total+feed.Size, open+feed.Large.Open
		exempt(&u.Feeds[i], feed.Large.Open)
		if feed.Large.Open > actual[largest].Large.Open {
			largest = i
		}
	}
	for i, feed := range actual {
		exempt(&u.Feeds[i], feed.Large.Finished)
		if total+u.WAL.Size > b.Retainable() {
			u.Feeds[i].Unretained = feed.Large.FinishedEnd
		}
	}

	// What the volume cannot spare counts. It would pause all feeds at the limit, and before that cost them their
	// history. That price is paid only while the open items may still fit into the feeds' share.
	refused := open > b.Spare && (u.feedsOver(b.Limit) || open > b.Limit/4*3 && u.feedsOver(b.Retainable()))
	if refused {
		feed := &u.Feeds[largest]
		feed.Size = min(feed.Size, actual[largest].Size-min(actual[largest].Size, feed.Large.Open))
	}
	if walHeld {
		total += u.WAL.Size
	}
	rooms := map[FeedID]ItemRoom{}
	for i, feed := range actual {
		most := b.Limit + b.Spare + feed.Large.Open
		rooms[feed.ID] = ItemRoom{
			From: feed.End, Size: feed.Large.Open, Refused: refused && i == largest, Room: most - min(most, total),
		}
	}
	return u, rooms
}

// FeedsSize returns the bytes of all feeds.
func (u SpoolUsage) FeedsSize() (size uint64) {
	for _, feed := range u.Feeds {
		size += feed.Size
	}
	return size
}

// feedsOver reports whether the feeds take more than their part of a limit.
func (u SpoolUsage) feedsOver(limit uint64) bool {
	walSize := u.WAL.Size
	if u.SegmentSize != 0 {
		walSize = max(walSize, limit/4)
	}
	return u.FeedsSize() > max(limit-min(limit, walSize), limit/4)
}
