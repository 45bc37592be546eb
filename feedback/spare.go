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
	// Left is the slot's position when it left the route.
	Left protocol.LSN `json:"left"`
	// Until is where that feed ended at the time. The change is final once the consumer has confirmed more.
	Until protocol.LSN `json:"until"`
}

// Spares are a slot's spare routes, oldest first. They are immutable.
type Spares []Spare

// With adds the route that a slot leaves for one that ends in the share next. If that is one too many, the latest
// goes under which nothing was confirmed, since that was only a look. Without such a one, the second oldest goes.
func (s Spares) With(left Spare, next ShareRef) Spares {
	s = slices.DeleteFunc(append(slices.Clone(s), left), func(spare Spare) bool { return spare.Last() == next })
	if len(s) <= maxSpares {
		return s
	}
	gone := 1
	for i := 2; i < len(s); i++ {
		if s[i].Left == s[i-1].Left {
			gone = i
		}
	}
	return slices.Delete(s, gone, gone+1)
}

// Keeping returns those that a slot at a position still keeps, without the legs that it has passed. A feed that has
// failed holds WAL on the upstream, so its route is kept only while the consumer has confirmed nothing under another
// key.
func (s Spares) Keeping(confirmed protocol.LSN, healthy func(FeedID) bool) (kept Spares) {
	for _, spare := range s {
		if confirmed <= spare.Left || confirmed <= spare.Until && healthy(spare.Feed) {
			spare.Route = spare.From(confirmed)
			kept = append(kept, spare)
		}
	}
	return kept
}
