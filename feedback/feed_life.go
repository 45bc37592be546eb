package feedback

import (
	"cmp"

	"github.com/walrelay/walrelay/protocol"
)

// MaxFeeds is the most feeds that a relay has. Feeds that were set aside do not count.
const MaxFeeds = 64

// FeedPhase is a state in a feed's life cycle. It says what the feed has on the upstream.
type FeedPhase string

const (
	// FeedAbsent is the phase of a feed that has no record.
	FeedAbsent FeedPhase = ""
	// FeedCreating is a feed whose upstream slot is about to be made, and which has no log yet. After a crash it is
	// retired.
	FeedCreating FeedPhase = "creating"
	// FeedReceiving is a feed with a log and an upstream slot.
	FeedReceiving FeedPhase = "receiving"
	// FeedRetiring is a feed whose stream has ended for good, and whose upstream slot is yet to be dropped.
	FeedRetiring FeedPhase = "retiring"
	// FeedRetired is a feed without an upstream slot. Its log stays while a slot needs it.
	FeedRetired FeedPhase = "retired"
	// FeedSetAside is a feed with the items that another feed had past a fork. It serves no slot, and stays until an
	// operator drops it.
	FeedSetAside FeedPhase = "set_aside"
)

// FeedEvent is what takes a feed from one phase to another.
type FeedEvent string

// The events of a feed's life. The table of transitions says where each leads.
const (
	FeedCreate   FeedEvent = "create"
	FeedBegin    FeedEvent = "begin"
	FeedAbandon  FeedEvent = "abandon"
	FeedStop     FeedEvent = "stop"
	FeedDropSlot FeedEvent = "drop-slot"
	FeedImport   FeedEvent = "import"
	FeedPutAside FeedEvent = "put-aside"
	FeedDelete   FeedEvent = "delete"
)

// feedTransitions has every change of phase that a feed can make.
var feedTransitions = map[FeedPhase]map[FeedEvent]FeedPhase{
	FeedAbsent: {
		FeedCreate: FeedCreating,
		FeedImport: FeedRetired, // A salvage or a fork fills its log. A crash leaves it to be deleted.
	},
	FeedCreating: {
		FeedBegin:   FeedReceiving,
		FeedAbandon: FeedAbsent, // The upstream has refused to create the slot.
		FeedStop:    FeedRetiring,
	},
	FeedReceiving: {FeedStop: FeedRetiring},
	FeedRetiring:  {FeedDropSlot: FeedRetired},
	FeedRetired: {
		FeedPutAside: FeedSetAside,
		FeedDelete:   FeedAbsent,
	},
	FeedSetAside: {FeedDelete: FeedAbsent},
}

// After returns the phase that an event leads to, and whether the event can happen in this phase.
func (p FeedPhase) After(event FeedEvent) (next FeedPhase, possible bool) {
	next, possible = feedTransitions[p][event]
	return next, possible
}

// FeedUse says what depends on a feed.
type FeedUse struct {
	// Slots are the slots whose routes end in the feed. Legs are the slots that it serves only up to some position.
	Slots, Legs []protocol.SlotName
	// LegsUntil is where the last leg on the feed ends. The legs of dropped slots count too.
	LegsUntil protocol.LSN
	// Read says that a stream still reads the feed's log, or that a slot would after a crash or a restore.
	Read bool
}

// FeedLife has the facts that decide whether a feed is retired. No job may be using the feed meanwhile.
type FeedLife struct {
	Phase FeedPhase
	// Healthy says that the feed is receiving and has not failed.
	Healthy bool
	// Salvaging says that a salvage is filling the feed's log.
	Salvaging bool
	// Kept says that the feed is to live on without slots for now, as it does while a dropped slot can be restored.
	Kept bool
	// HandedOn says that its slots have gone on to another feed with their keys, and Remembered that its log is kept for
	// now so that they can be rewound.
	HandedOn, Remembered bool
	// Held says that a share of it has ended, whose slots may need a copy of its upstream slot.
	Held bool
	// End is where the feed's log ends, and Acknowledged where its upstream slot may stand.
	End, Acknowledged protocol.LSN
	Ack               AckMode
	Use               FeedUse
}

// Next returns the event that takes an unused feed one step towards its end. It returns "" if the feed must stay.
func (f FeedLife) Next() FeedEvent {
	switch {
	case f.Phase == FeedSetAside, f.Salvaging, len(f.Use.Slots) > 0, f.Healthy && f.needsUpstreamSlot():
		return ""
	case f.Phase == FeedCreating, f.Phase == FeedReceiving:
		return FeedStop
	case f.Phase == FeedRetiring:
		return FeedDropSlot
	case f.Phase == FeedRetired && len(f.Use.Legs) == 0 && !f.Use.Read && !f.Remembered:
		return FeedDelete
	}
	return ""
}

// needsUpstreamSlot reports whether a healthy feed in which no route ends must go on receiving.
func (f FeedLife) needsUpstreamSlot() bool {
	// Under AckDownstream the upstream keeps what a consumer lacks, and it takes a slot to do so.
	keepsWAL := f.Ack == AckDownstream && len(f.Use.Legs) > 0
	// On a mirror that was promoted, a leg can lack what only the upstream slot has.
	incomplete := f.End < f.Use.LegsUntil
	// Sharing must not cost a consumer its margin.
	keepsMargin := f.HandedOn && len(f.Use.Legs) > 0 && f.Acknowledged < f.Use.LegsUntil
	return f.Kept || f.Held || keepsWAL || incomplete || keepsMargin
}

// Replacement describes how well one feed, the survivor, could replace another with the same key.
type Replacement struct {
	Survivor Cover
	// Continues says that everything in the other feed lies on the survivor's history.
	Continues bool
	// Start is where the other feed's log begins. Needed is the oldest position that its slots need, and Restorable the
	// oldest that its dropped slots would need. Each of those two is zero if there is no such slot.
	Start, Needed, Restorable protocol.LSN
	// RestartsDelay says that the survivor received a delayed slot's backlog later, so the delay would begin anew.
	RestartsDelay bool
	Ack           AckMode
}

// Harmless reports whether no slot would be worse off on the survivor.
func (r Replacement) Harmless() bool {
	// A feed without slots is kept only for its history, so the survivor must have all of that.
	protects := r.Survivor.Protects(cmp.Or(r.Needed, r.Start), r.Ack)
	restores := r.Restorable == 0 || r.Survivor.Start <= max(r.Restorable, r.Start)
	return r.Continues && protects && restores && !r.RestartsDelay
}

// Merge is a pair of feeds with the same key, of which the first may give way to the other.
type Merge struct {
	Feed, Other FeedID
	// ByOther describes the replacement of Feed by Other, and ByFeed that of Other by Feed.
	ByOther, ByFeed Replacement
}

// GivesWay reports whether the first feed is to be merged into the other. Of two that could
// replace each other, the one with more history stays, or else the newer one.
func (m Merge) GivesWay() bool {
	if !m.ByOther.Harmless() {
		return false
	}
	if !m.ByFeed.Harmless() {
		return true
	}
	return cmp.Or(cmp.Compare(m.ByOther.Survivor.Start, m.ByFeed.Survivor.Start), cmp.Compare(m.Feed, m.Other)) < 0
}
