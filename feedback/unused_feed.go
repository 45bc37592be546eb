package feedback

import (
	"cmp"
	"slices"
	"time"
)

// Headroom is how many of the upstream's replication slots, and how many of its walsenders, unused feeds leave free.
// A new subscription takes that many of each at once: one for itself, and two for its table copies.
const Headroom = 3

// Unused reports whether a feed keeps its upstream slot only because it is Kept, so that no live slot would miss it.
func (f FeedLife) Unused() bool {
	kept := f.Next() == ""
	f.Kept = false
	return kept && f.Phase == FeedReceiving && f.Next() == FeedStop
}

// Leaving reports whether a feed is about to lose its upstream slot.
func (f FeedLife) Leaving() bool { return f.Next() == FeedStop || f.Next() == FeedDropSlot }

// UnusedFeed describes a feed for which FeedLife.Unused is true.
type UnusedFeed struct {
	ID FeedID
	// LastDrop is when the last of the slots that could be restored onto the feed was dropped. It is zero if there is
	// no such slot.
	LastDrop time.Time
}

// SortByWorth puts the feed that matters least first. That is one onto which no slot can be restored, and after those
// the one whose slots were dropped longest ago, since a mistaken drop is usually noticed soon.
func SortByWorth(unused []UnusedFeed) {
	slices.SortFunc(unused, func(a, b UnusedFeed) int {
		return cmp.Or(a.LastDrop.Compare(b.LastDrop), cmp.Compare(a.ID, b.ID))
	})
}

// Occupancy says how many of the upstream's replication slots, or of its walsenders, are in use.
type Occupancy struct{ Used, Max int }

// Shortfall returns how many feeds must go, so that the headroom is free after wanted more are taken.
func (o Occupancy) Shortfall(wanted int) int { return max(0, o.Used+wanted+Headroom-o.Max) }
