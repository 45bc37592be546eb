package feedback

import (
	"cmp"
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// FeedID numbers a feed. Zero means "none", and no number is used twice.
type FeedID uint32

// Leg is a stretch of a route: the items of a feed that lie before Until.
type Leg struct {
	Feed  FeedID       `json:"feed"`
	Until protocol.LSN `json:"until"`
	// Fit is set if the feed has other publications than the route's last one.
	Fit *Fit `json:"fit,omitempty"`
	// From is the first PREPARE that the leg's commits need. It is set if the feed is two-phase, and the slot is not or
	// wants no other origins.
	From protocol.LSN `json:"from,omitzero"`
}

// Route says which feeds a logical slot is served from. It is immutable.
type Route struct {
	// Legs come first, in order. A slot has them after its key has changed, until
	// its consumer reaches the start of the new feed. Each is complete in the spool.
	Legs []Leg  `json:"legs,omitempty"`
	Feed FeedID `json:"feed"`
}

// At returns the leg that holds pos. The last one has no end.
func (r Route) At(pos protocol.LSN) Leg {
	if rest := r.From(pos).Legs; len(rest) > 0 {
		return rest[0]
	}
	return Leg{Feed: r.Feed, Until: protocol.MaxLSN}
}

// From leaves out the legs that end at or before pos.
func (r Route) From(pos protocol.LSN) Route {
	for len(r.Legs) > 0 && r.Legs[0].Until <= pos {
		r.Legs = r.Legs[1:]
	}
	return r
}

// Needs returns from where on a consumer at pos needs a feed, or zero if it does not.
func (r Route) Needs(feed FeedID, pos protocol.LSN) protocol.LSN {
	for _, leg := range r.From(pos).Legs {
		if leg.Feed == feed {
			return min(pos, cmp.Or(leg.From, pos))
		}
		pos = leg.Until
	}
	if r.Feed == feed {
		return pos
	}
	return 0
}

// Switch returns the route of a consumer at pos that goes over to a feed at its start.
func (r Route) Switch(pos protocol.LSN, feed FeedID, start protocol.LSN) Route {
	next := Route{Feed: feed}
	for pos < start {
		leg := r.At(pos)
		leg.Until = min(leg.Until, start)
		next.Legs, pos = append(next.Legs, leg), leg.Until
	}
	return next
}

// Replace returns the route with one feed in place of another.
func (r Route) Replace(old, by FeedID) Route {
	r.Legs = slices.Clone(r.Legs)
	for i := range r.Legs {
		if r.Legs[i].Feed == old {
			r.Legs[i].Feed = by
		}
	}
	if r.Feed == old {
		r.Feed = by
	}
	return r
}

// Cover is what a feed can offer a slot.
type Cover struct {
	// Start is where its spool begins, and Acknowledged where its upstream slot may stand.
	Start, Acknowledged protocol.LSN
	// Verified says that it is streaming, so its upstream slot is known to continue the spool.
	Verified bool
}

// Protects reports whether the feed can stand in for an upstream slot at pos, so that
// this may be dropped. Under AckDownstream the upstream must keep the WAL, too.
func (c Cover) Protects(pos protocol.LSN, mode AckMode) bool {
	return c.Verified && c.Start <= pos && (mode != AckDownstream || c.Acknowledged <= pos)
}
