package rekey

import (
	"context"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
)

// bridgeTo moves the slot to a feed, by way of legs on the feeds that it has if that starts after its position.
func (c *change) bridgeTo(ctx context.Context, feed *feeds.Share) error {
	start := feed.Cover().Start
	if c.beginsTwoPhase { // The consumer needs every PREPARE that the feed has had.
		start = feed.Key().TwoPhaseAt
	}
	// The old feed has gone on meanwhile, and its upstream slot never passes it. Unless that is another slot.
	if _, end := c.old.Range(); start > max(end, c.slot.Flushed) {
		if !c.old.Entry().Open() {
			return errShareEnded
		}
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"gap in the feed: it ends at %s, and the one for the new publications or options starts at %s", end, start)
	}
	route, err := c.fit(ctx, c.slot.Logical.Switch(c.slot.Flushed, feed.Ref(), start))
	if err != nil {
		return err
	}
	// If the last change was only a look, the route before it has the better backlog.
	for _, spare := range c.slot.Logical.Spares {
		last := c.Feeds.Share(spare.Last())
		if _, end := last.Range(); end < start || !feed.Continues(last.Feed) || c.flaws(route) == 0 {
			continue
		}
		other, err := c.fit(ctx, spare.Switch(c.slot.Flushed, feed.Ref(), start))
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
		feed := c.Feeds.Share(leg.Ref())
		facts := feedback.Republishing{Has: feed.Key().Publications, Wants: c.key.Publications, From: from}
		if !slices.Equal(facts.Has, facts.Wants) {
			var err error
			// The tables first: the survey after them shows any change that came between.
			if facts.Today, err = c.conn.Publications(slices.Concat(facts.Has, facts.Wants)); err != nil {
				return route, err
			}
			if err := c.Streams.Survey(ctx, feed.Feed, c.conn); err != nil {
				return route, err
			}
			facts.Census = feed.Record().Census
		}
		route.Legs[i].Fit, from = facts.Fit(), leg.Until
	}
	return route, c.keepPrepares(ctx, route)
}

// flaws counts what may hold the slot on a route.
func (c *change) flaws(route feedback.Route) int {
	var legs []feedback.Mismatch
	for _, leg := range route.Legs {
		legs = append(legs, c.Feeds.Share(leg.Ref()).Key().Mismatch(c.key, leg, c.slot.Logical.Copied))
	}
	return feedback.CountFlaws(legs)
}
