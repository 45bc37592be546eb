package slots

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// catchUpPatience is how long a change of key waits for the old feed to reach the present.
const catchUpPatience = 10 * time.Second

// keyChange moves a slot, whose stream has not begun, to a feed with another key.
//
// A direct slot would decode its whole backlog anew. So does the relay, if a feed with that key reaches back
// far enough or the margin has kept the backlog on the upstream. Otherwise the old route is served up to where
// the new feed starts, as far as its Fit allows. Either way the old route stays as a spare until the consumer has
// confirmed more than it held, since a stream that confirms nothing must leave no trace.
type keyChange struct {
	*Registry
	slot spool.Slot
	key  spool.FeedKey
	// start is where the stream is going to start.
	start protocol.LSN
	// old is the last feed of the slot's route.
	old  *feeds.Feed
	conn *upstream.Conn
	// waited says that the old feed has had its time to catch up.
	waited bool
}

func (r *Registry) changeKey(ctx context.Context, record spool.Slot, key spool.FeedKey, start protocol.LSN) (err error) {
	c := &keyChange{Registry: r, slot: record, key: key, start: max(start, record.Flushed), old: r.Feeds.Get(record.Logical.Feed)}
	if c.old.Record().Salvage != nil {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q has only the salvaged changes of the publications %s",
			record.Name, c.old.Key().PublicationNames())
	}
	// If the upstream is down, what is spooled may still do.
	if c.old.CompleteKey(ctx) == nil && c.old.Serves(key) {
		return nil
	}
	if done, err := c.useWhatIsSpooled(); done || err != nil {
		return err
	}
	if c.conn, err = r.dialLogical(ctx, key); err != nil {
		return err
	}
	defer c.conn.Close()
	feed, err := c.findFeed(ctx)
	if err != nil {
		return err
	}
	return c.bridgeTo(feed)
}

// useWhatIsSpooled goes over to a feed that has the whole backlog, or back to a spare route. It needs no upstream.
func (c *keyChange) useWhatIsSpooled() (done bool, err error) {
	c.trimMu.RLock()
	defer c.trimMu.RUnlock()
	if feed := c.sharedFeed(); feed != nil && feed.Cover().Start <= c.slot.Flushed {
		return true, c.take(feedback.Route{Feed: feed.ID})
	}
	for _, spare := range c.slot.Logical.Spares {
		feed, moved := c.Feeds.Get(spare.Feed), c.slot
		moved.Logical = &spool.Subscription{Route: spare.Route}
		// If the present route was only looked at, it does not matter what has become of its feed.
		continues := c.slot.Flushed <= spare.Left || feed.Continues(c.old)
		if feed.Serves(c.key) && continues && c.checkSpooled(moved) == nil {
			return true, c.take(spare.Route)
		}
	}
	return false, nil
}

// sharedFeed returns the feed with the key that reaches back furthest, if there is one on the slot's history.
func (c *keyChange) sharedFeed() *feeds.Feed {
	if feed := c.earliestFeed(c.key); feed != nil && feed.Continues(c.old) {
		return feed
	}
	return nil
}

// findFeed returns a feed with the key that starts as early as is of use, and no later than the old one ends.
func (c *keyChange) findFeed(ctx context.Context) (*feeds.Feed, error) {
	// A mistyped name has no tables, so on PostgreSQL 18 the consumer would confirm its backlog unseen.
	if err := c.conn.CheckPublications(c.key.Publications); err != nil {
		return nil, err
	}
	identity, _, err := c.old.Verify(c.conn)
	if err != nil {
		return nil, err
	}
	source, sourceAt, err := c.earliestSource()
	if err != nil {
		return nil, err
	}
	// Short of the whole backlog, it is enough to have all that follows the snapshots of the consumer's table copies.
	var useful []protocol.LSN
	for _, pos := range slices.Concat([]protocol.LSN{c.slot.Flushed, c.start}, c.snapshotsFor(c.slot.Name)) {
		if pos >= sourceAt {
			useful = append(useful, pos)
		}
	}
	slices.Sort(useful)

	shared := c.sharedFeed()
	if shared != nil && (len(useful) == 0 || shared.Cover().Start <= useful[0]) {
		_, err := c.awaitPresent(ctx, identity)
		return shared, err
	}
	feed, err := c.Feeds.Create(ctx, c.conn, c.key, feeds.Seed{
		Slot: source, Census: c.old.Record().Census, QuietUntil: identity.Flushed,
		Place: func(copied protocol.SlotName) (protocol.LSN, error) { return c.place(ctx, copied, useful, identity) },
	})
	if shared != nil && protocol.CodeOf(err) == protocol.ConfigurationLimitExceeded {
		_, err := c.awaitPresent(ctx, identity)
		return shared, err
	}
	return feed, err
}

// earliestSource returns the one of the slot's upstream slots that is furthest back, and its position.
func (c *keyChange) earliestSource() (source protocol.SlotName, at protocol.LSN, err error) {
	names := []protocol.SlotName{c.old.Slot}
	for _, spare := range c.slot.Logical.Spares {
		if feed := c.Feeds.Get(spare.Feed); feed.Healthy() && feed.Continues(c.old) {
			names = append(names, feed.Slot)
		}
	}
	if c.slot.Phase == spool.SlotTakingOver {
		names = append(names, c.slot.Name)
	}
	source, at = c.old.Slot, protocol.MaxLSN
	for _, name := range names {
		slot, err := c.conn.InspectLogicalSlot(name)
		if err != nil {
			return "", 0, err
		}
		if slot.Usable && slot.Confirmed < at {
			source, at = name, slot.Confirmed
		}
	}
	return source, at, nil
}

// place advances a new feed's upstream slot to the first of some positions from which its publications
// can be decoded, or else to the present. A publication cannot be decoded from before it was created.
func (c *keyChange) place(ctx context.Context, slot protocol.SlotName, useful []protocol.LSN, identity upstream.Identity) (protocol.LSN, error) {
	for _, pos := range append(slices.Compact(useful), identity.Flushed) {
		if pos > c.slot.Flushed {
			end, err := c.awaitPresent(ctx, identity)
			if err != nil {
				return 0, err
			}
			pos = min(pos, end)
		}
		begin, err := c.conn.AdvanceLogicalSlot(ctx, slot, pos)
		if err != nil || begin >= identity.Flushed || c.decodesAnywhere() {
			return begin, err
		}
		decodes, err := c.conn.Decodes(ctx, slot, c.key.Selection)
		if errors.Is(err, upstream.ErrCannotTell) {
			decodes, err = c.existedAt(begin)
		}
		if decodes || err != nil {
			return begin, err
		}
	}
	if _, end := c.old.Range(); !c.old.Healthy() { // It will get no further.
		return c.conn.AdvanceLogicalSlot(ctx, slot, min(end, identity.Flushed))
	}
	return 0, protocol.Errorf(protocol.CannotConnectNow, "the slot cannot change to these publications until its feed has caught up with their creation")
}

// existedAt reports whether the new publications are known to be older than a position, without decoding. A table copy shows that they are.
func (c *keyChange) existedAt(pos protocol.LSN) (bool, error) {
	if slices.Contains(c.snapshotsFor(c.slot.Name), pos) {
		return true, nil
	}
	today, err := c.conn.Publications(c.key.Publications)
	old := c.old.Record()
	return !slices.ContainsFunc(c.key.Publications, func(name string) bool {
		return old.Census.Since(name) > pos && !old.Census.EndedBy(today[name].Altered, pos)
	}), err
}

// decodesAnywhere reports whether the age of the new publications cannot matter. The old feed has tried those that it has.
// PostgreSQL 18 goes without one until it was created, which loses nothing unless it stands in for one that is dropped.
func (c *keyChange) decodesAnywhere() bool {
	includes := func(all, some []string) bool {
		return !slices.ContainsFunc(some, func(name string) bool { return !slices.Contains(all, name) })
	}
	has, wants := c.old.Key().Publications, c.key.Publications
	return c.old.Healthy() && (includes(has, wants) || includes(wants, has) && c.conn.MajorVersion() >= 18)
}

// awaitPresent gives the old feed time to reach where the upstream was, and returns a position up to which a
// leg on it may go. That is never later than now, so a table copy that starts afterwards misses nothing.
func (c *keyChange) awaitPresent(ctx context.Context, identity upstream.Identity) (protocol.LSN, error) {
	if !c.waited {
		c.waited = true
		waiting, cancel := context.WithTimeout(ctx, catchUpPatience)
		c.old.Await(waiting, identity.Flushed)
		cancel()
	}
	_, end := c.old.Range()
	end = min(end, max(identity.Flushed, c.slot.Flushed))
	// A feed that begins past the guard could begin past a fork.
	waiting, cancel := context.WithTimeoutCause(ctx, catchUpPatience,
		protocol.Errorf(protocol.CannotConnectNow, "the slot cannot change its publications or options until the failover guard moves on"))
	defer cancel()
	return end, c.awaitGuard(waiting, identity.Timeline, end)
}

// bridgeTo moves the slot to a feed, by way of legs on the feeds that it has if that starts after its position.
func (c *keyChange) bridgeTo(feed *feeds.Feed) error {
	start := feed.Cover().Start
	// The old feed has gone on meanwhile, and its upstream slot never passes it. Unless that is another slot.
	if _, end := c.old.Range(); start > max(end, c.slot.Flushed) {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"gap in the feed: it ends at %s, and the one for the new publications or options starts at %s", end, start)
	}
	route, err := c.fit(c.slot.Logical.Route.Switch(c.slot.Flushed, feed.ID, start))
	if err != nil {
		return err
	}
	// If the last change was only a look, the route before it has the better backlog.
	for _, spare := range c.slot.Logical.Spares {
		last := c.Feeds.Get(spare.Feed)
		if _, end := last.Range(); end < start || !feed.Continues(last) || c.flaws(route) == 0 {
			continue
		}
		other, err := c.fit(spare.Switch(c.slot.Flushed, feed.ID, start))
		if err != nil {
			return err
		}
		if c.flaws(other) < c.flaws(route) {
			route = other
		}
	}
	c.trimMu.RLock()
	defer c.trimMu.RUnlock()
	if feed.Cover().Start > max(start, c.slot.Flushed) {
		return protocol.Errorf(protocol.CannotConnectNow, "the feed for the new publications or options was trimmed meanwhile")
	}
	return c.take(route)
}

// fit judges each leg of a new route by the publications as they are now.
func (c *keyChange) fit(route feedback.Route) (feedback.Route, error) {
	from := c.slot.Flushed
	for i, leg := range route.Legs {
		feed := c.Feeds.Get(leg.Feed)
		change := feedback.Republishing{Has: feed.Key().Publications, Wants: c.key.Publications, From: from}
		if !slices.Equal(change.Has, change.Wants) {
			var err error
			// The tables first: the survey after them shows any change that came between.
			if change.Today, err = c.conn.Publications(slices.Concat(change.Has, change.Wants)); err != nil {
				return route, err
			}
			if err := feed.Survey(c.conn); err != nil {
				return route, err
			}
			change.Census = feed.Record().Census
		}
		route.Legs[i].Fit, from = change.Fit(), leg.Until
	}
	return route, nil
}

// flaws counts what may hold the slot on a route.
func (c *keyChange) flaws(route feedback.Route) (n int) {
	for _, leg := range route.Legs {
		n += c.Feeds.Get(leg.Feed).Key().Mismatch(c.key, leg, c.slot.Logical.Copied).Flaws()
	}
	return n
}

// take puts the slot on a route, and keeps the one before as a spare.
func (c *keyChange) take(route feedback.Route) error {
	feed := c.Feeds.Get(route.Feed)
	c.Log.Info("a slot's consumer asks for other changes, and moves to another feed", slotField(c.slot.Name), feedField(feed),
		zap.Bool("has_the_backlog", len(route.From(c.slot.Flushed).Legs) == 0))
	_, end := c.old.Range()
	return c.edit(c.slot.Name, func(s *slot) {
		c.rerouteLocked(s, func(next *spool.Subscription) {
			next.Spares, next.Route = next.Spares.With(feedback.Spare{Route: next.Route, Left: s.Flushed, Until: max(end, s.Flushed)}, route.Feed), route
		})
		if !samePublications(c.old.Key(), c.key) {
			s.copier = feedback.Copier{Since: time.Now()}
		}
		c.creditCopiesLocked(s)
	})
}
