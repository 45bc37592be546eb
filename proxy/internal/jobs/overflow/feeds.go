package overflow

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// levelPatience is how long a new feed gets to come level with the one whose slots it is to take.
const levelPatience = 2 * time.Second

// split parks a feed, and has some of its slots go on from another feed. If they cannot, the feed is parked all the
// same: then only those wait, and not every consumer of the relay.
func (k *Keeper) split(ctx context.Context, id feedback.FeedID, movers []protocol.SlotName) error {
	feed := k.Feeds.Get(id)
	if feed == nil {
		return nil
	}
	if k.Cluster.Synchrony().Standbys.Has(string(feed.Slot)) {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"synchronous_standby_names names the feed %q, so commits would wait if it were parked", feed.Slot).
			WithHint("Name the relay there instead, or a consumer.")
	}
	movers = slices.DeleteFunc(slices.Clone(movers), func(name protocol.SlotName) bool {
		record := k.Slots.Record(name)
		return !record.Fed() || !record.Logical.EndsIn(feed.ID)
	})
	move := func(next *feeds.Feed) error { return k.Backlogs.HandOn(ctx, movers, feed.ID, next.ID) }
	return k.handOn(ctx, feed, movers, move, func() error {
		if feed.Record().Parked {
			return nil
		}
		k.Log.Warn("parking a feed whose slots are far behind; the upstream keeps the rest of their changes", feed.Field())
		return feed.Store(func(r *catalog.Feed) { r.Parked = true })
	})
}

// depart has some slots go on from another feed, so that a shared one no longer takes in their keys' changes.
func (k *Keeper) depart(ctx context.Context, id feedback.FeedID, movers []protocol.SlotName) error {
	feed := k.Feeds.Get(id)
	if feed == nil || feed.Record().Sharing == nil || k.Cluster.Synchrony().Standbys.Has(string(feed.Slot)) {
		return nil
	}
	// Whole keys leave, with their dropped slots. They can be rewound into this feed, and inherit its upstream slot.
	move := func(next *feeds.Feed) (err error) {
		for _, to := range next.Shares() {
			start, _ := to.Range()
			err = errors.Join(err, slots.NewShares(k.Slots).HandOver(ctx, feed.Share(to.Ref().Share), to, start))
		}
		return err
	}
	return k.handOn(ctx, feed, movers, move, func() error { return nil })
}

// handOn finds another feed for some of a feed's slots, and has move put them there. Whether or not there is one, it
// then calls a function while the feed is still locked.
func (k *Keeper) handOn(
	ctx context.Context, feed *feeds.Feed, movers []protocol.SlotName, move func(*feeds.Feed) error, then func() error,
) error {
	var (
		pins      feeds.Pins
		successor *feeds.Feed
		obstacle  error
	)
	defer pins.Release()
	if len(movers) > 0 {
		successor, obstacle = k.successor(ctx, &pins, feed, movers)
	}
	// Until the successor has all that the feed has now, a slot would lose by moving there.
	if _, end := feed.Range(); successor != nil && !successor.Reaches(ctx, end, levelPatience) {
		obstacle = protocol.Errorf(protocol.CannotConnectNow,
			"the feed %q has yet to catch up with the feed %q", successor.Slot, feed.Slot)
		successor = nil
	}
	unlock, err := feed.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if k.Feeds.Get(feed.ID) != feed || feed.Record().Phase != feedback.FeedReceiving {
		return nil
	}
	if successor != nil && successor.Continues(feed) {
		if err := move(successor); err != nil {
			return err
		}
		k.Log.Info("slots go on from another feed, so as not to wait for one that is far behind",
			feed.Field(), zap.String("to", string(successor.Slot)), zap.Int("slots", len(movers)))
	}
	return errors.Join(obstacle, then())
}

// successor pins and returns a feed with the slots' keys that starts no later than a feed ends, or than some of its
// slots stand. It makes one if there is none.
func (k *Keeper) successor(
	ctx context.Context, pins *feeds.Pins, feed *feeds.Feed, movers []protocol.SlotName,
) (*feeds.Feed, error) {
	var own feeds.Pins
	defer own.Release()
	if err := own.Add(ctx, feed); err != nil || !feed.Healthy() {
		return nil, err
	}
	conn, err := k.Control.Logical(ctx, feed.Key())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if _, _, err := k.Streams.Verify(ctx, feed, conn.Conn); err != nil {
		return nil, err
	}
	record := feed.Record()
	_, end := feed.Range()
	existing, err := pins.AddBest(ctx, func() []*feeds.Share {
		return slices.DeleteFunc(k.Feeds.Healthy(record.Key), func(other *feeds.Share) bool {
			shared := record.Sharing != nil || other.Record().Sharing != nil
			return shared || other.Feed == feed || !other.Continues(feed) || other.Cover().Start > end
		})
	})
	if err != nil {
		return nil, err
	}
	if existing != nil {
		return existing.Feed, nil
	}
	// The slots stay on the old feed as far as it goes now, so nothing is decoded twice and no delay begins anew.
	// A feed that began past the guard could begin past a fork.
	begin := feed.Boundary(min(end, k.Guard.State().Limit(record.History)))
	if oldest := k.Backlogs.Position(movers, feed.ID); oldest > end { // They have come from another feed, or server.
		begin = oldest
	}
	begin = max(begin, record.Regrouped())
	shares := k.sharesOf(record, movers)
	if len(shares) == 0 { // Their shares have ended, and are about to have feeds of their own.
		return nil, nil
	}
	return k.Creator.Create(ctx, pins, conn.Conn, record.Key, upkeep.Seed{
		Slot: feed.Slot, From: record, Shares: shares, QuietUntil: record.QuietUntil,
		Place: func(next *feeds.Feed) (protocol.LSN, error) {
			return k.place(ctx, conn.Conn, next, begin, max(begin, end))
		},
	})
}

// sharesOf returns a feed's open shares that some slots go on from.
func (k *Keeper) sharesOf(feed catalog.Feed, names []protocol.SlotName) (ids []feedback.ShareID) {
	for _, share := range feed.OpenShares() {
		ref := feedback.ShareRef{Feed: feed.ID, Share: share.ID}
		if slices.ContainsFunc(names, func(name protocol.SlotName) bool {
			record := k.Slots.Record(name)
			return record.Fed() && record.Logical.LastLegOn(ref) == protocol.MaxLSN
		}) {
			ids = append(ids, share.ID)
		}
	}
	return ids
}

// place advances a successor's upstream slot to begin. An upstream relay may be able to make it two-phase only from a
// later position, which must not be past latest.
func (k *Keeper) place(
	ctx context.Context, conn *upstream.Conn, next *feeds.Feed, begin, latest protocol.LSN,
) (protocol.LSN, error) {
	if conn.Relay() && next.Key().TwoPhaseAt != 0 {
		placed, err := k.Streams.Place(ctx, next, []protocol.LSN{begin, latest})
		if err == nil && placed > latest {
			err = protocol.Errorf(protocol.CannotConnectNow, "the upstream relay cannot decode from %s again", latest)
		}
		if !errors.Is(err, upstream.ErrNotInRelay) {
			return placed, err
		}
	}
	return conn.AdvanceLogicalSlot(ctx, next.Slot, begin)
}

// unpark makes a parked feed an ordinary one, which other slots may join, and which may be merged.
func (k *Keeper) unpark(id feedback.FeedID) error {
	feed := k.Feeds.Get(id)
	if feed == nil || !feed.Record().Parked {
		return nil
	}
	k.Log.Info("a parked feed has caught up", feed.Field())
	return feed.Store(func(r *catalog.Feed) { r.Parked, r.WALEnds = false, nil })
}
