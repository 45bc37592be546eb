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
	Share ShareID      `json:"share,omitzero"`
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
	Legs  []Leg   `json:"legs,omitempty"`
	Feed  FeedID  `json:"feed"`
	Share ShareID `json:"share,omitzero"`
}

// Ref names the share that the leg lies on.
func (l Leg) Ref() ShareRef { return ShareRef{Feed: l.Feed, Share: l.Share} }

// Last names the share that the route ends in.
func (r Route) Last() ShareRef { return ShareRef{Feed: r.Feed, Share: r.Share} }

// Feeds returns that of each leg, and then the last one.
func (r Route) Feeds() (ids []FeedID) {
	for _, leg := range r.Legs {
		ids = append(ids, leg.Feed)
	}
	return append(ids, r.Feed)
}

// AllLegs returns the legs, and then the one without an end.
func (r Route) AllLegs() []Leg { return append(slices.Clip(r.Legs), r.At(protocol.MaxLSN)) }

// At returns the leg that holds pos. The last one has no end.
func (r Route) At(pos protocol.LSN) Leg {
	if rest := r.From(pos).Legs; len(rest) > 0 {
		return rest[0]
	}
	return Leg{Feed: r.Feed, Share: r.Share, Until: protocol.MaxLSN}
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

// Switch returns the route of a consumer at pos that goes over to a share at its start.
func (r Route) Switch(pos protocol.LSN, share ShareRef, start protocol.LSN) Route {
	next := share.Route()
	for pos < start {
		leg := r.At(pos)
		leg.Until = min(leg.Until, start)
		next.Legs, pos = append(next.Legs, leg), leg.Until
	}
	return next
}

// HandOn returns the route with one share in place of another from start on. The two must have the same key.
func (r Route) HandOn(old, next ShareRef, start protocol.LSN) Route {
	var (
		legs []Leg
		from protocol.LSN
	)
	for _, leg := range r.AllLegs() {
		if leg.Ref() == old && leg.Until > start {
			if from < start {
				before := leg
				before.Until = start
				legs = append(legs, before)
			}
			leg.Feed, leg.Share = next.Feed, next.Share
		}
		legs, from = append(legs, leg), leg.Until
	}
	handed := legs[len(legs)-1].Ref().Route()
	if len(legs) > 1 {
		handed.Legs = legs[:len(legs)-1]
	}
	return handed
}

// CutBack returns the route with no leg past a fork, from where its last feed has the new history.
func (r Route) CutBack(fork protocol.LSN) Route {
	if i := slices.IndexFunc(r.Legs, func(leg Leg) bool { return leg.Until >= fork }); i >= 0 {
		r.Legs = slices.Clone(r.Legs[:i+1])
		r.Legs[i].Until = fork
	}
	return r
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
