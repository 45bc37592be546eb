package slots

import (
	"cmp"
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool"
)

// needs returns from where on a slot needs a feed, or zero.
func needs(s spool.Slot, id feedback.FeedID) protocol.LSN {
	if !fed(s) {
		return 0
	}
	return s.Logical.Needs(id, s.Flushed)
}

// rerouteLocked replaces a logical slot's subscription with a changed copy.
func (r *Registry) rerouteLocked(s *slot, change func(*spool.Subscription)) {
	r.tellFeedsLocked(s)
	next := *s.Logical
	change(&next)
	if !slices.ContainsFunc(next.Routes(), func(route feedback.Route) bool { return len(route.Legs) > 0 }) {
		next.Copied = nil
	}
	s.Logical = &next
	r.tellFeedsLocked(s)
	if s.lease != nil {
		s.lease.rerouted.Raise()
	}
}

// tellFeedsLocked has a slot's feeds, if it has any, look at their claims again.
func (r *Registry) tellFeedsLocked(s *slot) {
	if s.Logical == nil {
		return
	}
	for _, route := range s.Logical.Routes() {
		for _, leg := range append(slices.Clip(route.Legs), feedback.Leg{Feed: route.Feed}) {
			if feed := r.Feeds.Get(leg.Feed); feed != nil {
				feed.ClaimsChanged()
			}
		}
	}
}

// FeedSummary returns the oldest claims on a feed.
func (r *Registry) FeedSummary(id feedback.FeedID) (summary feedback.Summary) {
	r.mu.Lock()
	for _, s := range r.slots {
		if from := needs(s.Slot, id); from != 0 {
			claim := feedback.Claim{Slot: s.Name, Holder: string(s.Name), Flushed: from, Replayed: s.Replayed}
			decodable := []protocol.LSN{from}
			if r.gateOf(s.Slot).HoldsBack() {
				claim.Replayed = 0 // Or a commit under remote_apply would wait for its gate.
				decodable = r.pendingSnapshotsLocked(s, r.Config.Upstream.Margin)
			}
			if s.Phase == spool.SlotReleasing && s.Logical.Feed == id {
				summary.Pinned.Lower(from, claim.Holder)
			}
			for _, pos := range decodable {
				summary.Decodable.Lower(pos, claim.Holder)
			}
			summary.Add(claim, r.Config.Upstream.AckSlots)
		}
	}
	r.mu.Unlock()
	return summary
}

// FeedNeeded returns the oldest position of a feed that a slot needs, or MaxLSN. Dropped slots that can be restored count too.
func (r *Registry) FeedNeeded(id feedback.FeedID) protocol.LSN {
	r.mu.Lock()
	defer r.mu.Unlock()
	return min(cmp.Or(r.feedNeededLocked(id).Value, protocol.MaxLSN), cmp.Or(r.droppedNeedLocked(id), protocol.MaxLSN))
}

// FeedChanged has a feed's streams look at their source again.
func (r *Registry) FeedChanged(id feedback.FeedID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for l := range r.leases {
		if l.reading == id || l.slot != nil && fed(l.slot.Slot) && l.slot.Logical.Feed == id {
			l.rerouted.Raise()
		}
	}
}

// feedNeededLocked returns the oldest position of a feed that must stay, also after a crash.
func (r *Registry) feedNeededLocked(id feedback.FeedID) (oldest feedback.Oldest[protocol.LSN]) {
	for _, s := range r.slots {
		oldest.Lower(needs(s.Slot, id), string(s.Name))
		oldest.Lower(needs(s.stored, id), string(s.Name))
		// A consumer can confirm more than it has been sent.
		if l := s.lease; l != nil && fed(s.Slot) && !l.ended {
			oldest.Lower(s.Logical.Needs(id, protocol.LSN(l.sent.Load())), string(s.Name))
		}
	}
	return oldest
}

// WhileTrimmingFeed is WhileTrimming for a feed.
func (r *Registry) WhileTrimmingFeed(id feedback.FeedID, trim func(needed, restorable protocol.LSN) error) error {
	r.trimMu.Lock()
	defer r.trimMu.Unlock()
	r.mu.Lock()
	needed, restorable := r.feedNeededLocked(id).Value, r.droppedNeedLocked(id)
	r.mu.Unlock()
	return trim(needed, restorable)
}

// EvictFromFeed invalidates the slot that needs the oldest part of a feed. One that has another route keeps only that instead.
func (r *Registry) EvictFromFeed(id feedback.FeedID) error {
	return r.change(func() error {
		s := r.slots[protocol.SlotName(r.feedNeededLocked(id).Holder)]
		if s == nil {
			return nil
		}
		if r.evictSparesLocked(s, id) {
			return nil
		}
		if s.lease != nil {
			s.lease.evictLocked()
		}
		if s.Phase == spool.SlotTakingOver { // Its original has all that it needs.
			s.Phase, s.Twin = spool.SlotReleased, spool.Twin{Hidden: true}
			r.forgetClaimLocked(s)
		} else {
			r.invalidateLocked(s)
		}
		return nil
	})
}

// evictSparesLocked leaves a slot only a route that does without a feed, if it has one: the present one, or the one before a look.
func (r *Registry) evictSparesLocked(s *slot, id feedback.FeedID) bool {
	if !fed(s.Slot) || len(s.Logical.Spares) == 0 {
		return false
	}
	routes := []feedback.Route{s.Logical.Route}
	for _, spare := range s.Logical.Spares {
		if s.lease == nil && s.Flushed <= spare.Left {
			routes = append(routes, spare.Route)
		}
	}
	i := slices.IndexFunc(routes, func(route feedback.Route) bool { return route.Needs(id, s.stored.Flushed) == 0 })
	if i >= 0 {
		r.rerouteLocked(s, func(next *spool.Subscription) { next.Route, next.Spares = routes[i], nil })
	}
	return i >= 0
}

// Begin returns where a logical stream starts that asks for pos.
func (l *Lease) Begin(ctx context.Context, pos protocol.LSN) (protocol.LSN, error) {
	r := l.registry
	r.mu.Lock()
	s := l.slot
	pos, err := l.resumeLocked(pos)
	if err != nil {
		r.mu.Unlock()
		return 0, err
	}
	rewound := s.Logical.Rewound
	pos = max(cmp.Or(pos, s.Logical.Restored), s.Flushed)
	l.probation, l.begun = feedback.Probation{Slot: s.Flushed, Start: pos}, time.Now()
	if pos > s.Flushed { // The gate's waking has the stream ask for a report.
		time.AfterFunc(feedback.ProbationTime, l.gate.Wake)
	}
	s.Replayed = min(s.Replayed, pos) // A consumer that crashed has lost what it had not flushed.
	if l.Sent(pos); rewound != 0 {
		r.rerouteLocked(s, func(next *spool.Subscription) { next.Rewound = 0 })
	}
	if rewound != 0 && pos > max(rewound, s.Flushed) {
		r.Log.Warn("a rewound slot's consumer starts from a later position of its own; rewind again, and set a subscriber's origin back too",
			slotField(s.Name), zap.Stringer("rewound_to", rewound), zap.Stringer("lsn", pos))
	}
	forked := s.Logical.Fork.Set()
	r.mu.Unlock()
	// After a crash its positions on the new timeline would be taken for the old one's.
	if forked {
		if err := r.Store(); err != nil {
			return 0, err
		}
		r.AwaitMirror(ctx)
	}
	return pos, l.gate.Begin(pos)
}

// Gate returns a logical stream's.
func (l *Lease) Gate() *gates.Gate { return l.gate }

// Rerouted has a value whenever Source may have changed since it was last received from.
func (l *Lease) Rerouted() <-chan struct{} { return l.rerouted }

// Source returns what a logical stream reads at pos. The log stays open until the next
// call, or Close.
func (l *Lease) Source(pos protocol.LSN) (*queue.Source, error) {
	r := l.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	if !fed(l.slot.Slot) {
		return nil, invalidated(l.slot.Name)
	}
	l.reading = l.slot.Logical.At(pos).Feed
	return r.sourceLocked(l.slot, pos, *l.key), nil
}

func (r *Registry) sourceLocked(s *slot, pos protocol.LSN, wants spool.FeedKey) *queue.Source {
	leg := s.Logical.At(pos)
	feed := r.Feeds.Get(leg.Feed)
	source := queue.NewSource(feed.Record(), feed.Log(), leg, wants, s.Logical.Copied)
	source.Failure = r.Feeds.Get(s.Logical.Feed).Status().Failure
	return source
}
