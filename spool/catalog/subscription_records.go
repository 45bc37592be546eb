package catalog

import (
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Subscription has the fields that only a logical slot has. It is immutable.
type Subscription struct {
	Database string `json:"database"`
	// Plugin is that of the slot's feeds. It is not known for a slot that has never been in the relay.
	Plugin protocol.Plugin `json:"plugin,omitzero"`
	feedback.Route
	// Spares are the routes of the slot's earlier keys, which are kept while a change of key is provisional.
	Spares feedback.Spares `json:"spares,omitempty"`
	// Copied has the tables that the consumer has copied since its legs began, and is nil once there are none.
	Copied   feedback.Copied `json:"copied,omitempty"`
	Failover bool            `json:"failover,omitzero"`
	Gate     GateID          `json:"gate"`
	// Restored is, on a slot that was restored, the position that its consumer had applied by then. A stream that names no
	// position of its own starts there.
	Restored protocol.LSN  `json:"restored,omitzero"`
	Fork     feedback.Fork `json:"fork,omitzero"`
	// Rewound is the position that the slot was rewound to, until its next stream.
	Rewound protocol.LSN `json:"rewound,omitzero"`
	// TwoPhaseAt is the position since which the slot is two-phase, or feedback.TwoPhaseAsked, or zero.
	TwoPhaseAt protocol.LSN `json:"two_phase_at,omitzero"`
}

// TwoPhaseSince is TwoPhaseAt, but zero for a slot that is not two-phase until its next stream.
func (s *Subscription) TwoPhaseSince() protocol.LSN {
	if s.TwoPhaseAt == feedback.TwoPhaseAsked {
		return 0
	}
	return s.TwoPhaseAt
}

// Routes returns the present route, and then the spare ones.
func (s *Subscription) Routes() []feedback.Route {
	routes := []feedback.Route{s.Route}
	for _, spare := range s.Spares {
		routes = append(routes, spare.Route)
	}
	return routes
}

// Needs returns the position from which a consumer at pos needs a feed on any of the routes, or zero if it does not
// need that feed.
func (s *Subscription) Needs(feed feedback.FeedID, pos protocol.LSN) protocol.LSN {
	oldest := feedback.Oldest[protocol.LSN]{Value: s.Route.Needs(feed, pos)}
	for _, spare := range s.Spares {
		oldest.Lower(spare.Needs(feed, pos), "")
	}
	return oldest.Value
}

// EndsIn reports whether a feed is the last of any of the routes, and so must go on.
func (s *Subscription) EndsIn(feed feedback.FeedID) bool {
	return slices.ContainsFunc(s.Routes(), func(r feedback.Route) bool { return r.Feed == feed })
}

// LastLegOn returns where the last leg on a share ends, on any of the routes, or zero if there is none.
func (s *Subscription) LastLegOn(share feedback.ShareRef) (until protocol.LSN) {
	note := func(route feedback.Route) {
		for _, leg := range route.Legs {
			if leg.Ref() == share {
				until = max(until, leg.Until)
			}
		}
		if route.Last() == share {
			until = protocol.MaxLSN
		}
	}
	note(s.Route)
	for _, spare := range s.Spares {
		note(spare.Route)
	}
	return until
}

// ChangeRoutes replaces each route with what a function makes of it. Call it only on a copy, since a stored
// Subscription is immutable.
func (s *Subscription) ChangeRoutes(change func(feedback.Route) feedback.Route) {
	s.Route, s.Spares = change(s.Route), slices.Clone(s.Spares)
	for i := range s.Spares {
		s.Spares[i].Route = change(s.Spares[i].Route)
	}
}

// HandOn has the routes of a consumer at pos go on from start with one share in place of another. Call it only on a
// copy.
func (s *Subscription) HandOn(pos protocol.LSN, old, next feedback.ShareRef, start protocol.LSN) {
	s.ChangeRoutes(func(route feedback.Route) feedback.Route { return route.HandOn(old, next, start).From(pos) })
}

// ReplaceFeed puts one feed in the place of another on all routes. Call it only on a copy.
func (s *Subscription) ReplaceFeed(old, by feedback.FeedID) {
	s.ChangeRoutes(func(route feedback.Route) feedback.Route { return route.Replace(old, by) })
}
