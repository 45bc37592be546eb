package feedback

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// maxSpares is how many routes a slot keeps beside its present one. Each can cost a slot on the upstream.
const maxSpares = 3

// Spare is a route that a slot had before a stream asked for another key. In PostgreSQL a stream that confirms
// nothing leaves no trace, so the route's last feed goes on, and the slot can come back to it.
type Spare struct {
	Route
	// Until is where that feed ended at the time. The change is final once the consumer has confirmed more.
	Until protocol.LSN `json:"until"`
}

// Spares are a slot's spare routes, oldest first. They are immutable.
type Spares []Spare

// With adds the route that a slot leaves for one that ends in the feed next. If that is one too many,
// the second oldest goes: the oldest is the last that the consumer is known to have meant.
func (s Spares) With(left Spare, next FeedID) Spares {
	s = slices.DeleteFunc(append(slices.Clone(s), left), func(spare Spare) bool { return spare.Feed == next })
	if len(s) > maxSpares {
		s = slices.Delete(s, 1, 2)
	}
	return s
}

// Keeping returns those that a slot at a position still keeps, without the legs that it has passed.
func (s Spares) Keeping(confirmed protocol.LSN, usable func(FeedID) bool) (kept Spares) {
	for _, spare := range s {
		if confirmed <= spare.Until && usable(spare.Feed) {
			kept = append(kept, Spare{Route: spare.From(confirmed), Until: spare.Until})
		}
	}
	return kept
}
