// Package rekey moves a slot to a feed with another key, when its consumer asks for other publications or options.
//
// A direct slot would decode its whole backlog anew. So does the relay, if a feed with that key reaches back
// far enough or the margin has kept the backlog on the upstream. Otherwise the old route is served up to where
// the new feed starts, as far as its Fit allows. Either way the old route stays as a spare until the consumer has
// confirmed more than it held, since a stream that confirms nothing must leave no trace.
package rekey

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
	"github.com/walrelay/walrelay/proxy/internal/jobs/present"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool"
)

// catchUpPatience is how long a change of key waits for the old feed to reach the present.
const catchUpPatience = 10 * time.Second

// errTrimmed refuses a route whose beginning has been trimmed since it was chosen.
var errTrimmed error = protocol.Errorf(protocol.CannotConnectNow,
	"the feed for the new publications or options was trimmed meanwhile")

// Changer is safe for concurrent use.
type Changer struct {
	Slots   *slots.Table
	Copies  slots.TableCopies
	Feeds   *feeds.Set
	Streams *logical.Streams
	Creator *upkeep.Creator
	Control *cluster.Control
	Present present.Waiter
}

// change is one change of key.
type change struct {
	*Changer
	slot spool.Slot
	key  spool.FeedKey
	// start is where the stream is going to start.
	start protocol.LSN
	// pins has the feeds of the slot's routes, and those that the change considers.
	pins feeds.Pins
	// old is the last feed of the slot's route.
	old  *feeds.Feed
	conn *upstream.Conn
	// waited says that the old feed has had its time to catch up.
	waited bool
}

// Change moves a slot to a feed with a key. The caller has the slot locked, and has
// leased it for a stream that has not begun, and that asks for start.
func (ch *Changer) Change(ctx context.Context, name protocol.SlotName, key spool.FeedKey, start protocol.LSN) (err error) {
	c := &change{Changer: ch, key: key}
	defer c.pins.Release()
	if c.slot, err = ch.Slots.PinFeeds(ctx, &c.pins, name); err != nil {
		return err
	}
	if !c.slot.Fed() {
		return slots.Invalidated(name)
	}
	c.start, c.old = max(start, c.slot.Flushed), ch.Feeds.Get(c.slot.Logical.Feed)
	if c.old.Record().Salvage != nil {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"replication slot %q has only the salvaged changes of the publications %s", name, c.old.Key().PublicationNames())
	}
	// If the upstream is down, what is spooled may still do.
	_ = ch.Streams.CompleteKey(ctx, c.old)
	if c.old.Serves(key) {
		return nil
	}
	if err := c.useWhatIsSpooled(ctx); !errors.Is(err, errTrimmed) {
		return err
	}
	conn, err := ch.Control.Logical(ctx, key)
	if err != nil {
		return err
	}
	defer conn.Close()
	c.conn = conn.Conn
	feed, err := c.findFeed(ctx)
	if err != nil {
		return err
	}
	return c.bridgeTo(ctx, feed)
}

// useWhatIsSpooled goes over to a feed that has the whole backlog, or back to a spare route.
// It needs no upstream. If the spool has neither, it fails with errTrimmed.
func (c *change) useWhatIsSpooled(ctx context.Context) error {
	shared, err := c.sharedFeed(ctx)
	if err != nil {
		return err
	}
	var routes []feedback.Route
	if shared != nil && shared.Cover().Start <= c.slot.Flushed {
		routes = append(routes, feedback.Route{Feed: shared.ID})
	}
	for _, spare := range c.slot.Logical.Spares {
		feed := c.Feeds.Get(spare.Feed)
		// If the present route was only looked at, it does not matter what has become of its feed.
		if feed.Serves(c.key) && (c.slot.Flushed <= spare.Left || feed.Continues(c.old)) {
			routes = append(routes, spare.Route)
		}
	}
	for _, route := range routes {
		if err := c.take(ctx, route); !errors.Is(err, errTrimmed) {
			return err
		}
	}
	return errTrimmed
}

// sharedFeed pins the feed with the key that reaches back furthest, and returns it if it is on the slot's history.
func (c *change) sharedFeed(ctx context.Context) (*feeds.Feed, error) {
	feed, err := c.Feeds.PinHealthy(ctx, &c.pins, c.key)
	if feed == nil || !feed.Continues(c.old) {
		return nil, err
	}
	return feed, nil
}

// findFeed returns a feed with the key that starts as early as is of use, and no later than the old one ends.
func (c *change) findFeed(ctx context.Context) (*feeds.Feed, error) {
	// A mistyped name has no tables, so on PostgreSQL 18 the consumer would confirm its backlog unseen.
	if err := c.conn.CheckPublications(c.key.Publications); err != nil {
		return nil, err
	}
	identity, _, err := c.Streams.Verify(ctx, c.old, c.conn)
	if err != nil {
		return nil, err
	}
	source, sourceAt, err := c.earliestSource()
	if err != nil {
		return nil, err
	}
	// Short of the whole backlog, it is enough to have all that follows the snapshots of the consumer's table copies.
	var useful []protocol.LSN
	for _, pos := range slices.Concat([]protocol.LSN{c.slot.Flushed, c.start}, c.Copies.Snapshots(c.slot.Name)) {
		if pos >= sourceAt {
			useful = append(useful, pos)
		}
	}
	slices.Sort(useful)

	shared, err := c.sharedFeed(ctx)
	if err != nil {
		return nil, err
	}
	if shared != nil && (len(useful) == 0 || shared.Cover().Start <= useful[0]) {
		_, err := c.awaitPresent(ctx, identity)
		return shared, err
	}
	feed, err := c.Creator.Create(ctx, &c.pins, c.conn, c.key, upkeep.Seed{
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
func (c *change) earliestSource() (source protocol.SlotName, at protocol.LSN, err error) {
	names := []protocol.SlotName{c.old.Slot}
	for _, spare := range c.slot.Logical.Spares {
		if feed := c.Feeds.Get(spare.Feed); feed.Healthy() && feed.Continues(c.old) {
			names = append(names, feed.Slot)
		}
	}
	if c.slot.Phase == feedback.SlotTakingOver {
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
func (c *change) place(ctx context.Context, slot protocol.SlotName, useful []protocol.LSN, identity upstream.Identity) (protocol.LSN, error) {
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
func (c *change) existedAt(pos protocol.LSN) (bool, error) {
	if slices.Contains(c.Copies.Snapshots(c.slot.Name), pos) {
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
func (c *change) decodesAnywhere() bool {
	includes := func(all, some []string) bool {
		return !slices.ContainsFunc(some, func(name string) bool { return !slices.Contains(all, name) })
	}
	has, wants := c.old.Key().Publications, c.key.Publications
	return c.old.Healthy() && (includes(has, wants) || includes(wants, has) && c.conn.MajorVersion() >= 18)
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
	end = min(end, max(identity.Flushed, c.slot.Flushed))
	// A feed that begins past the guard could begin past a fork.
	waiting, cancel := context.WithTimeoutCause(ctx, catchUpPatience,
		protocol.Errorf(protocol.CannotConnectNow, "the slot cannot change its publications or options until the failover guard moves on"))
	defer cancel()
	return end, c.Present.AwaitGuard(waiting, identity.Timeline, end)
}

// bridgeTo moves the slot to a feed, by way of legs on the feeds that it has if that starts after its position.
func (c *change) bridgeTo(ctx context.Context, feed *feeds.Feed) error {
	start := feed.Cover().Start
	// The old feed has gone on meanwhile, and its upstream slot never passes it. Unless that is another slot.
	if _, end := c.old.Range(); start > max(end, c.slot.Flushed) {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"gap in the feed: it ends at %s, and the one for the new publications or options starts at %s", end, start)
	}
	route, err := c.fit(ctx, c.slot.Logical.Route.Switch(c.slot.Flushed, feed.ID, start))
	if err != nil {
		return err
	}
	// If the last change was only a look, the route before it has the better backlog.
	for _, spare := range c.slot.Logical.Spares {
		last := c.Feeds.Get(spare.Feed)
		if _, end := last.Range(); end < start || !feed.Continues(last) || c.flaws(route) == 0 {
			continue
		}
		other, err := c.fit(ctx, spare.Switch(c.slot.Flushed, feed.ID, start))
		if err != nil {
			return err
		}
		if c.flaws(other) < c.flaws(route) {
			route = other
		}
	}
	return c.take(ctx, route)
}

// fit judges each leg of a new route by the publications as they are now.
func (c *change) fit(ctx context.Context, route feedback.Route) (feedback.Route, error) {
	from := c.slot.Flushed
	for i, leg := range route.Legs {
		feed := c.Feeds.Get(leg.Feed)
		facts := feedback.Republishing{Has: feed.Key().Publications, Wants: c.key.Publications, From: from}
		if !slices.Equal(facts.Has, facts.Wants) {
			var err error
			// The tables first: the survey after them shows any change that came between.
			if facts.Today, err = c.conn.Publications(slices.Concat(facts.Has, facts.Wants)); err != nil {
				return route, err
			}
			if err := c.Streams.Survey(ctx, feed, c.conn); err != nil {
				return route, err
			}
			facts.Census = feed.Record().Census
		}
		route.Legs[i].Fit, from = facts.Fit(), leg.Until
	}
	return route, nil
}

// flaws counts what may hold the slot on a route.
func (c *change) flaws(route feedback.Route) (n int) {
	for _, leg := range route.Legs {
		n += c.Feeds.Get(leg.Feed).Key().Mismatch(c.key, leg, c.slot.Logical.Copied).Flaws()
	}
	return n
}

// take puts the slot on a route, and keeps the one before as a spare. The mirror must have the change
// before the stream begins: after a promotion it would make it again, when a table copy may have begun.
func (c *change) take(ctx context.Context, route feedback.Route) error {
	_, end := c.old.Range()
	return c.Slots.Update(ctx, commit.Confirmed, func(tx *slots.Tx) error {
		d := tx.Slot(c.slot.Name)
		if !d.Fed() {
			return slots.Invalidated(c.slot.Name)
		}
		d.Reroute(func(next *spool.Subscription) {
			left := feedback.Spare{Route: next.Route, Left: d.Flushed, Until: max(end, d.Flushed)}
			next.Spares, next.Route = next.Spares.With(left, route.Feed), route
		})
		if tx.CheckSpooled(d.Slot) != nil {
			return errTrimmed
		}
		d.CreditCopies(!c.old.Key().SamePublications(c.key))
		tx.Log(zap.InfoLevel, "a slot's consumer asks for other changes, and moves to another feed",
			slots.Field(d.Name), c.Feeds.Get(route.Feed).Field(),
			zap.Bool("has_the_backlog", len(route.From(d.Flushed).Legs) == 0))
		return nil
	})
}
