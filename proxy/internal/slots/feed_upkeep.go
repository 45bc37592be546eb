package slots

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool"
)

// mergePatience is how long a feed may take to come level with one that it is to replace.
const mergePatience = 200 * time.Millisecond

// mergeSlack is how much later a merge may make a delayed slot.
const mergeSlack = 50 * time.Millisecond

// feedUse says who depends on a feed.
type feedUse struct {
	// slots are served from it from some point on, and legs only up to one.
	slots, legs []protocol.SlotName
	// until is where the last leg on it ends, also of a dropped slot.
	until protocol.LSN
	// log says that a stream, or a stored slot, still refers to it.
	log bool
}

func (r *Registry) useOf(id feedback.FeedID) (use feedUse) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for name, s := range r.slots {
		until := lastLegOn(s.Slot, id)
		use.until = max(use.until, until)
		switch {
		case !fed(s.Slot):
		case s.Logical.EndsIn(id):
			use.slots = append(use.slots, name)
		case until != 0:
			use.legs = append(use.legs, name)
		}
		use.log = use.log || fed(s.stored) && s.stored.Logical.Needs(id, 1) != 0
	}
	for _, s := range r.dropped {
		use.until = max(use.until, lastLegOn(s.Slot, id))
		use.log = use.log || needs(s.Slot, id) != 0 && s.Logical.Feed != id
	}
	for l := range r.leases {
		use.log = use.log || l.reading == id
	}
	slices.Sort(use.slots)
	slices.Sort(use.legs)
	return use
}

// lastLegOn returns where a slot's last leg on a feed ends, or zero if it has none.
func lastLegOn(s spool.Slot, id feedback.FeedID) (until protocol.LSN) {
	if !fed(s) {
		return 0
	}
	for _, route := range s.Logical.Routes() {
		for _, leg := range route.Legs {
			if leg.Feed == id {
				until = max(until, leg.Until)
			}
		}
	}
	return until
}

// SlotsOf returns the slots that need a feed, by name.
func (r *Registry) SlotsOf(id feedback.FeedID) []protocol.SlotName {
	use := r.useOf(id)
	return slices.Sorted(slices.Values(append(use.slots, use.legs...)))
}

// tendFeeds merges, retires and deletes feeds. The caller holds moving.
func (r *Registry) tendFeeds(ctx context.Context) error {
	err := r.pruneLegs()
	for _, feed := range r.Feeds.List() {
		err = errors.Join(err, r.merge(ctx, feed), r.retireIfUnused(ctx, feed))
	}
	return err
}

// pruneLegs forgets the legs that consumers have passed, and the spare routes that they have confirmed past or that have failed.
func (r *Registry) pruneLegs() error {
	r.mu.Lock()
	pruned := false
	for _, s := range r.slots {
		if !fed(s.Slot) {
			continue
		}
		pos := s.Flushed
		if s.lease != nil {
			pos = min(pos, protocol.LSN(s.lease.sent.Load()))
		}
		rest := s.Logical.From(pos)
		spares := s.Logical.Spares.Keeping(s.Flushed, func(id feedback.FeedID) bool { return r.Feeds.Get(id).Healthy() })
		if len(rest.Legs) < len(s.Logical.Legs) || len(spares) < len(s.Logical.Spares) {
			pruned = true
			r.rerouteLocked(s, func(next *spool.Subscription) { next.Route, next.Spares = rest, spares })
		}
	}
	r.mu.Unlock()
	if pruned {
		return r.Store()
	}
	return nil
}

// merge moves a feed's slots to another with the same key, if one protects them all and
// has caught up. Of two that could replace each other, the one with more history stays.
func (r *Registry) merge(ctx context.Context, feed *feeds.Feed) error {
	if feed.Record().Phase != spool.FeedReceiving {
		return nil
	}
	for _, other := range r.Feeds.Healthy(feed.Key()) {
		if other == feed || feed.Healthy() && other.Cover().Start > feed.Cover().Start && r.mayAbsorb(feed, other) || !r.mayAbsorb(other, feed) {
			continue
		}
		_, end := feed.Range()
		waiting, cancel := context.WithTimeout(ctx, mergePatience)
		other.Await(waiting, end)
		cancel()
		if _, otherEnd := other.Range(); otherEnd >= end {
			return r.absorb(other, feed)
		}
	}
	return nil
}

func (r *Registry) mayAbsorb(survivor, feed *feeds.Feed) bool {
	var delayed []protocol.LSN
	r.mu.Lock()
	needed, restorable := r.feedNeededLocked(feed.ID).Value, r.droppedNeedLocked(feed.ID)
	for _, s := range r.slots {
		if from := needs(s.Slot, feed.ID); from != 0 && r.gateOf(s.Slot).DelayInForce() > 0 {
			delayed = append(delayed, from)
		}
	}
	r.mu.Unlock()
	start, _ := feed.Range()
	cover := survivor.Cover()
	// Without a slot, its history is all that it is kept for.
	return survivor.Continues(feed) && cover.Protects(cmp.Or(needed, start), r.Config.Upstream.Ack) &&
		(restorable == 0 || cover.Start <= max(restorable, start)) &&
		!slices.ContainsFunc(delayed, func(pos protocol.LSN) bool { return receivedLater(survivor, feed, pos) })
}

// receivedLater reports whether a delay at pos would begin anew on the survivor.
func receivedLater(survivor, feed *feeds.Feed, pos protocol.LSN) bool {
	ours, err := survivor.Log().ReceivedAt(pos)
	theirs, otherErr := feed.Log().ReceivedAt(pos)
	return err == nil && otherErr == nil && ours.Sub(theirs) > mergeSlack
}

func (r *Registry) absorb(survivor, feed *feeds.Feed) error {
	r.trimMu.RLock()
	defer r.trimMu.RUnlock()
	if !r.mayAbsorb(survivor, feed) {
		return nil
	}
	r.Log.Info("merging a feed into another with the same key", feedField(feed), zap.String("into", string(survivor.Slot)))
	if keep := feed.Record().KeepUntil; keep.After(survivor.Record().KeepUntil) {
		if err := survivor.KeepUntil(keep); err != nil {
			return err
		}
	}
	err := r.change(func() error {
		for _, s := range r.slots {
			if fed(s.Slot) {
				r.rerouteLocked(s, func(next *spool.Subscription) { next.ReplaceFeed(feed.ID, survivor.ID) })
			}
		}
		for _, s := range r.droppedLocked() {
			if needs(s.Slot, feed.ID) != 0 {
				next := *s.Logical
				next.ReplaceFeed(feed.ID, survivor.ID)
				s.Logical = &next
				r.setDroppedLocked(s.ID(), &s)
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return r.Feeds.Stop(feed)
}

// retireIfUnused takes a feed as far towards its end as its use allows.
func (r *Registry) retireIfUnused(ctx context.Context, feed *feeds.Feed) error {
	use, record := r.useOf(feed.ID), feed.Record()
	if record.Phase == spool.FeedSetAside || record.Salvage != nil && record.Salvage.Running {
		return nil
	}
	// Under AckDownstream the upstream keeps what a consumer lacks, and it takes a slot to do so.
	if len(use.slots) > 0 || len(use.legs) > 0 && r.Config.Upstream.Ack == feedback.AckDownstream && feed.Healthy() ||
		feed.Healthy() && time.Now().Before(record.KeepUntil) {
		return nil
	}
	// On a mirror that was promoted, a leg can lack what only the feed's upstream slot has.
	if _, end := feed.Range(); end < use.until && feed.Healthy() {
		return nil
	}
	if record.Phase != spool.FeedRetired {
		if err := r.Pair.AwaitFeed(ctx, record, use.until); err != nil {
			return err
		}
		// A crash must not bring back a slot whose feed is gone.
		if err := errors.Join(r.Store(), ctx.Err()); err != nil {
			return err
		}
		if err := r.Feeds.Stop(feed); err != nil {
			return err
		}
		if err := r.Feeds.Retire(ctx, feed); err != nil {
			return err
		}
	}
	if use = r.useOf(feed.ID); len(use.legs) > 0 || use.log {
		return nil
	}
	return r.Feeds.Delete(feed)
}

// DropFeed ends a feed that no slot needs, without waiting for spool.retain.
func (r *Registry) DropFeed(ctx context.Context, feed *feeds.Feed) error {
	if err := r.moving.Acquire(ctx, 1); err != nil {
		return context.Cause(ctx)
	}
	defer r.moving.Release(1)
	if r.Feeds.Get(feed.ID) == nil {
		return nil
	}
	if feed.Record().Phase == spool.FeedSetAside {
		return r.Feeds.Delete(feed)
	}
	if users := r.SlotsOf(feed.ID); len(users) > 0 {
		return protocol.Errorf(protocol.ObjectInUse, "feed %q is needed by replication slot %q", feed.Slot, users[0]).
			WithHint("Drop or release its slots first.")
	}
	r.forgetDropped(func(s spool.DroppedSlot) bool { return needs(s.Slot, feed.ID) != 0 })
	if err := r.Store(); err != nil {
		return err
	}
	if err := feed.KeepUntil(time.Time{}); err != nil {
		return err
	}
	if err := r.retireIfUnused(ctx, feed); err != nil {
		return protocol.Describe(err).WithHint("The relay keeps trying.")
	}
	return nil
}
