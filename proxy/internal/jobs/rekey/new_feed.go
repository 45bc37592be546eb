package rekey

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// catchUpPatience is how long a change of key waits for the old feed, and then for the failover guard.
	catchUpPatience = 10 * time.Second
	// snapshotPatience is how long it waits for the slot of a table copy that is being created. One that takes
	// longer is waiting for a transaction, so its snapshot is going to lie past the new feed's start.
	snapshotPatience = 3 * time.Second
)

// findFeed returns a feed with the key that starts as early as is of use, and no later than the old one ends.
func (c *change) findFeed(ctx context.Context) (*feeds.Share, error) {
	change := feedback.Republishing{Has: c.old.Key().Publications, Wants: c.key.Publications}
	if err := c.conn.CheckPublications(change.MustExist(c.conn.MajorVersion())); err != nil {
		return nil, err
	}
	identity, _, err := c.Streams.Verify(ctx, c.old.Feed, c.conn)
	if err != nil {
		return nil, err
	}
	useful := c.usefulStarts(ctx)
	source, sourceAt, err := c.earliestSource(useful)
	if err != nil {
		return nil, err
	}
	useful = slices.DeleteFunc(useful, func(pos protocol.LSN) bool { return pos < sourceAt })

	shared, err := c.sharedFeed(ctx)
	if err != nil {
		return nil, err
	}
	// A parked feed will not reach a start that lies past its end.
	if _, end := c.old.Range(); shared != nil && c.old.Record().Parked && shared.Cover().Start > max(end, c.slot.Flushed) {
		shared = nil
	}
	if shared != nil && (len(useful) == 0 || shared.Cover().Start <= useful[0]) {
		c.endTurn()
		_, err := c.awaitPresent(ctx, identity)
		return shared, err
	}
	feed, err := c.Creator.Create(ctx, &c.pins, c.conn, c.key, upkeep.Seed{
		Slot: source, From: c.old.Record(), QuietUntil: identity.Flushed,
		Place: func(feed *feeds.Feed) (protocol.LSN, error) { return c.place(ctx, feed, useful, identity) },
	})
	c.endTurn()
	if shared != nil && protocol.CodeOf(err) == protocol.ConfigurationLimitExceeded {
		_, err := c.awaitPresent(ctx, identity)
		return shared, err
	}
	if err != nil {
		return nil, err
	}
	return feed.Share(0), nil
}

// usefulStarts returns the feedback.UsefulStarts of the slot, once its consumer's table copies have their snapshots.
func (c *change) usefulStarts(ctx context.Context) []protocol.LSN {
	// How far back an upstream relay can decode is not known yet.
	if c.conn.Relay() || c.old.Status().Acknowledged > c.slot.Flushed {
		waiting, cancel := context.WithTimeout(ctx, snapshotPatience)
		c.Copies.AwaitSnapshots(waiting, c.slot.Name)
		cancel()
	}
	return feedback.UsefulStarts(max(c.slot.Flushed, c.key.TwoPhaseAt),
		slices.Concat(c.wanted, c.Copies.Snapshots(c.slot.Name)))
}

// earliestSource returns the upstream slot that a new feed's can be copied from and that is furthest back, and its
// position. That is the slot of one of the consumer's feeds, its original, or the slot of a table copy.
func (c *change) earliestSource(useful []protocol.LSN) (source protocol.SlotName, at protocol.LSN, err error) {
	source, at, err = c.heldSource()
	if source != "" || err != nil {
		return source, at, err
	}
	names := []protocol.SlotName{c.old.Slot}
	for _, spare := range c.slot.Logical.Spares {
		if feed := c.Feeds.Get(spare.Feed); feed.Healthy() && feed.Continues(c.old.Feed) {
			names = append(names, feed.Slot)
		}
	}
	for _, leg := range c.slot.Logical.From(c.slot.Flushed).Legs {
		feed := c.Feeds.Get(leg.Feed)
		// The slot may have left a parked feed there, or one for the sake of sharing.
		left := feed.Record().Parked || !feed.Plain()
		if left && feed.Healthy() && feed.Continues(c.old.Feed) {
			names = append(names, feed.Slot)
		}
	}
	if c.slot.Phase == feedback.SlotTakingOver {
		names = append(names, c.slot.Name)
	}
	if c.old.Healthy() { // Otherwise the copy's snapshot may lie past the old feed's end.
		names = append(names, c.Copies.SlotsAt(c.key.Database, useful)...)
	}
	source, at = c.old.Slot, protocol.MaxLSN
	for _, name := range names {
		slot, err := c.conn.InspectLogicalSlot(name)
		if err != nil {
			return "", 0, err
		}
		if slot.Usable && slot.Plugin == c.key.Plugin && slot.Confirmed < at {
			source, at = name, slot.Confirmed
		}
	}
	return source, at, nil
}

// heldSource returns the upstream slot of the feed that the consumer has yet to drain after a handover, if that has its
// whole backlog. The consumer keeps that slot back. A later feed's can go on at any moment, for other consumers.
func (c *change) heldSource() (protocol.SlotName, protocol.LSN, error) {
	legs := c.slot.Logical.From(c.slot.Flushed).Legs
	if len(legs) == 0 {
		return "", 0, nil
	}
	feed := c.Feeds.Get(legs[0].Feed)
	if feed.Plain() || !feed.Healthy() || !feed.Continues(c.old.Feed) {
		return "", 0, nil
	}
	slot, err := c.conn.InspectLogicalSlot(feed.Slot)
	if err != nil || !slot.Usable || slot.Confirmed > c.slot.Flushed {
		return "", 0, err
	}
	return feed.Slot, slot.Confirmed, nil
}

// place advances a new feed's upstream slot to the first of some positions from which its key can be
// decoded, or else to the present. It returns where the slot then stands.
func (c *change) place(
	ctx context.Context, feed *feeds.Feed, useful []protocol.LSN, identity upstream.Identity,
) (protocol.LSN, error) {
	if c.conn.Relay() {
		if begin, err := c.placeInRelay(ctx, feed, useful, identity); !errors.Is(err, upstream.ErrNotInRelay) {
			return begin, err
		}
	}
	if c.key.Plugin.Opaque() {
		return c.placeOpaque(ctx, feed, useful, identity)
	}
	var older error
	for _, wanted := range append(useful, identity.Flushed) {
		pos, err := c.reach(ctx, wanted, identity)
		if err == nil {
			older, err = c.checkOlderPrepared(ctx, pos)
		}
		if err != nil {
			return 0, err
		}
		if older != nil {
			continue
		}
		begin, err := c.conn.AdvanceLogicalSlot(ctx, feed.Slot, pos)
		if err != nil || begin >= identity.Flushed || c.decodesAnywhere() {
			return begin, err
		}
		// A publication cannot be decoded from before it was created.
		decodes, err := c.conn.Decodes(ctx, feed.Slot, c.key.Selection)
		if errors.Is(err, upstream.ErrCannotTell) {
			decodes, err = c.existedAt(begin)
		}
		if decodes || err != nil {
			return begin, err
		}
	}
	if older != nil {
		return 0, older
	}
	return c.placeAtEnd(ctx, feed, identity)
}

// reach returns pos, or the position before it up to which a leg on the old feed may go.
func (c *change) reach(ctx context.Context, pos protocol.LSN, identity upstream.Identity) (protocol.LSN, error) {
	if pos <= c.slot.Flushed {
		return pos, nil
	}
	end, err := c.awaitPresent(ctx, identity)
	if pos == identity.Flushed && pos <= end { // The upstream's WAL may have ended within a record.
		end = max(c.old.Boundary(pos), c.slot.Flushed, c.key.TwoPhaseAt)
	}
	return min(pos, end), err
}

// placeAtEnd is place for new publications that cannot be decoded from anywhere that the old feed has reached.
func (c *change) placeAtEnd(ctx context.Context, feed *feeds.Feed, identity upstream.Identity) (protocol.LSN, error) {
	if !c.old.Entry().Open() {
		return 0, errShareEnded
	}
	// A failed feed gets no further, and a parked one waits for this very consumer. PostgreSQL 18 goes without a
	// publication until its creation, as it would for a direct slot.
	parked := c.old.Record().Parked
	if _, end := c.old.Range(); !c.old.Healthy() || parked && c.conn.MajorVersion() >= 18 {
		return c.conn.AdvanceLogicalSlot(ctx, feed.Slot, min(end, identity.Flushed))
	}
	refusal := protocol.Errorf(protocol.CannotConnectNow,
		"the slot cannot change to these publications until its feed has caught up with their creation")
	if parked {
		refusal.Hint = "The slot is parked. Let its consumer catch up with the earlier publications first."
	}
	return 0, refusal
}

// placeOpaque is place for an opaque plugin, which can be decoded from anywhere if it accepts the options.
func (c *change) placeOpaque(
	ctx context.Context, feed *feeds.Feed, useful []protocol.LSN, identity upstream.Identity,
) (protocol.LSN, error) {
	if err := c.conn.CheckPluginOptions(ctx, feed.Slot, c.key.Selection); err != nil {
		return 0, err
	}
	pos := protocol.MaxLSN
	if len(useful) > 0 {
		pos = useful[0]
	}
	if pos > c.slot.Flushed {
		end, err := c.awaitPresent(ctx, identity)
		if err != nil {
			return 0, err
		}
		if end < pos { // The upstream's WAL may have ended within a record.
			pos = c.old.Boundary(end)
		}
	}
	return c.conn.AdvanceLogicalSlot(ctx, feed.Slot, pos)
}

// placeInRelay is place for a slot that the upstream relay has. That relay's slots stand further back than it can
// decode again, so it chooses the position. The backlog before it is judged here, where the table copies are known.
func (c *change) placeInRelay(
	ctx context.Context, feed *feeds.Feed, useful []protocol.LSN, identity upstream.Identity,
) (protocol.LSN, error) {
	_, end := c.old.Range()
	wanted := append(slices.Clone(useful), max(end, c.slot.Flushed))
	slices.Sort(wanted)
	begin, err := c.Streams.Place(ctx, feed, slices.Compact(wanted))
	if err != nil {
		return 0, err
	}
	if begin <= c.slot.Flushed {
		return c.conn.AdvanceLogicalSlot(ctx, feed.Slot, c.slot.Flushed)
	}
	identity.Flushed = begin
	if end, err := c.awaitPresent(ctx, identity); err != nil || end >= begin {
		return begin, err
	}
	return 0, protocol.Errorf(protocol.CannotConnectNow,
		"the slot cannot change its publications or options until its feed has caught up with the upstream relay")
}

// existedAt reports whether the new publications are known to be older than a position, without decoding.
func (c *change) existedAt(pos protocol.LSN) (bool, error) {
	today, err := c.conn.Publications(c.key.Publications)
	change := feedback.Republishing{Wants: c.key.Publications, Today: today, Census: c.old.Record().Census}
	return change.ExistedAt(pos), err
}

// decodesAnywhere reports whether the age of the new publications cannot matter.
func (c *change) decodesAnywhere() bool {
	change := feedback.Republishing{Has: c.old.Key().Publications, Wants: c.key.Publications}
	return c.old.Healthy() && change.DecodesAnywhere(c.conn.MajorVersion())
}

// awaitPresent gives the old feed time to reach where the upstream was, and returns a position up to which a
// leg on it may go. That is never later than now, so a table copy that starts afterwards misses nothing.
func (c *change) awaitPresent(ctx context.Context, identity upstream.Identity) (protocol.LSN, error) {
	if !c.waited {
		c.waited = true
		waiting, cancel := context.WithTimeout(ctx, catchUpPatience)
		c.old.Await(waiting, identity.Flushed)
		cancel()
	}
	_, end := c.old.Range()
	if end < identity.Flushed && !c.old.Entry().Open() {
		return 0, errShareEnded
	}
	end = min(end, max(identity.Flushed, c.slot.Flushed))
	// A feed that begins past the guard could begin past a fork.
	waiting, cancel := context.WithTimeoutCause(ctx, catchUpPatience, protocol.Errorf(protocol.CannotConnectNow,
		"the slot cannot change its publications or options until the failover guard moves on"))
	defer cancel()
	return end, c.Present.AwaitGuard(waiting, identity.Timeline, end)
}
