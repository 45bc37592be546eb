package slots

import (
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Claims is the view of the table that says what the slots and streams ask the relay to keep.
type Claims struct{ table *Table }

// NewClaims returns that view of a table.
func NewClaims(t *Table) Claims { return Claims{table: t} }

func claimOf(s catalog.Slot) feedback.Claim {
	return feedback.Claim{
		Slot: s.Name, Holder: string(s.Name), Flushed: s.Flushed, Replayed: s.Replayed, Horizon: s.Horizon,
	}
}

// Summary returns the oldest claims of all physical slots, and of streams without a slot.
func (c Claims) Summary() (summary feedback.Summary) {
	t := c.table
	ackSlots := t.options.Config.Upstream.AckSlots
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.slots {
		// PostgreSQL too keeps nothing for a slot that it has invalidated.
		if e.Logical == nil && (!e.Parking.Lost() || e.lease != nil) {
			summary.Add(claimOf(e.Slot), ackSlots)
		}
	}
	for l := range t.leases {
		if l.slot == nil {
			summary.Add(l.claim, ackSlots)
		}
	}
	return summary
}

// Changed has a value whenever Summary may have changed since it was last received from.
func (c Claims) Changed() <-chan struct{} { return c.table.walClaimsChanged }

// Serves reports whether a standby streams on a slot, or has and may come back.
func (c Claims) Serves(name protocol.SlotName) bool {
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	e := c.table.slots[name]
	return e != nil && e.Logical == nil && (e.lease != nil || e.Replayed != 0)
}

// OldestWAL returns the oldest WAL that a consumer needs now.
func (c Claims) OldestWAL() (oldest feedback.Oldest[protocol.LSN]) {
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.slots {
		if e.Logical == nil {
			oldest.Lower(e.Flushed, string(e.Name))
		}
	}
	for l := range t.leases {
		oldest.Lower(l.walNeededLocked(), l.claim.Holder)
	}
	return oldest
}

// FeedSummary returns the oldest claims on a feed.
func (c Claims) FeedSummary(id feedback.FeedID) (summary feedback.Summary) {
	t := c.table
	settings := t.options.Config.Upstream
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.slots {
		from := e.Needs(id)
		if from == 0 {
			continue
		}
		claim := feedback.Claim{Slot: e.Name, Holder: string(e.Name), Flushed: from, Replayed: e.Replayed}
		decodable := []protocol.LSN{from}
		if t.gateOf(e.Slot).HoldsBack() {
			claim.Replayed = 0 // Or a commit under remote_apply would wait for its gate.
			decodable = NewTableCopies(t).snapshotsLocked(e, settings.Margin)
		}
		if e.Phase == feedback.SlotReleasing && e.Logical.Feed == id {
			summary.Pinned.Lower(from, claim.Holder)
		}
		for _, pos := range decodable {
			summary.Decodable.Lower(pos, claim.Holder)
		}
		summary.Add(claim, settings.AckSlots)
	}
	return summary
}

// StoreProgress stores the consumers' progress now, so that the logs need not keep what a crash would ask for again.
func (c Claims) StoreProgress() error { return c.table.Store() }

// BeginTrim calls plan with what is needed. plan runs under the table's lock, and returns where logs are going
// to start. No new claim is admitted before those starts until end is called, so the caller can trim without
// the lock. Only one trim may run at a time.
func (c Claims) BeginTrim(plan func(Needs) map[feedback.FeedID]protocol.LSN) (end func()) {
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	t.trimming = plan(t.needsLocked())
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.trimming = nil
	}
}

// Reserve keeps a feed from being trimmed until end is called, and returns where it starts.
func (c Claims) Reserve(id feedback.FeedID) (start protocol.LSN, end func()) {
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	start = t.startLocked(id)
	route := feedback.Route{Feed: id}
	return start, t.reserveLocked(&catalog.Slot{Flushed: start, Logical: &catalog.Subscription{Route: route}})
}

// ReserveWAL keeps the WAL log from being trimmed past a position until end is called.
func (c Claims) ReserveWAL(pos protocol.LSN) (end func()) {
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	return c.table.reserveLocked(&catalog.Slot{Flushed: pos})
}

func (t *Table) reserveLocked(claim *catalog.Slot) (end func()) {
	t.reserved[claim] = struct{}{}
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.reserved, claim)
	}
}

// startLocked returns the first position of a log that a new claim can count on.
func (t *Table) startLocked(id feedback.FeedID) protocol.LSN {
	if id == 0 {
		return max(t.options.WAL.View().Start(), t.trimming[0])
	}
	start, _ := t.options.Feeds.Get(id).Range()
	return max(start, t.trimming[id])
}

// UseOf says what depends on a feed.
func (c Claims) UseOf(id feedback.FeedID) (use feedback.FeedUse) {
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	for name, e := range t.slots {
		until := lastLegOn(e.Slot, id)
		use.LegsUntil = max(use.LegsUntil, until)
		switch {
		case !e.Fed():
		case e.Logical.EndsIn(id):
			use.Slots = append(use.Slots, name)
		case until != 0:
			use.Legs = append(use.Legs, name)
		}
		use.Read = use.Read || e.stored.Fed() && slices.Contains(e.stored.Feeds(), id)
	}
	for _, s := range t.dropped {
		use.LegsUntil = max(use.LegsUntil, lastLegOn(s.Slot, id))
		use.Read = use.Read || s.Needs(id) != 0 && s.Logical.Feed != id
	}
	for l := range t.leases {
		use.Read = use.Read || l.reading == id
	}
	slices.Sort(use.Slots)
	slices.Sort(use.Legs)
	return use
}

// SlotsOf returns the slots that need a feed, by name.
func (c Claims) SlotsOf(id feedback.FeedID) []protocol.SlotName {
	use := c.UseOf(id)
	return slices.Sorted(slices.Values(append(use.Slots, use.Legs...)))
}

// DelayedOn returns from where on each delayed slot needs a feed.
func (c Claims) DelayedOn(id feedback.FeedID) (positions []protocol.LSN) {
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.slots {
		if from := e.Needs(id); from != 0 && t.gateOf(e.Slot).DelayInForce() > 0 {
			positions = append(positions, from)
		}
	}
	return positions
}

// lastLegOn returns where a slot's last leg on a feed ends, or zero if it has none.
func lastLegOn(s catalog.Slot, id feedback.FeedID) (until protocol.LSN) {
	if !s.Fed() {
		return 0
	}
	for _, route := range s.Logical.Routes() {
		for _, leg := range route.Legs {
			if leg.Feed == id {
				until = max(until, leg.Until)
			}
		}
	}
	return until
}

// AwaitedOn returns the oldest position on a feed of a slot whose consumer could be one of the upstream's synchronous
// standbys, or zero if there is none.
func (c Claims) AwaitedOn(id feedback.FeedID, standbys protocol.StandbyNames) protocol.LSN {
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	var oldest feedback.Oldest[protocol.LSN]
	for _, e := range t.slots {
		from := e.Needs(id)
		if from != 0 && (standbys.Wildcard || standbys.Has(e.consumerName())) && !t.gateOf(e.Slot).HoldsBack() {
			oldest.Lower(from, string(e.Name))
		}
	}
	return oldest.Value
}
