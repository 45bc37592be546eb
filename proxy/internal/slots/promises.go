package slots

import (
	"cmp"
	"maps"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Promises is the view of the table that keeps the ledger's promises. See feedback.LedgerEntry.
type Promises struct{ table *Table }

// NewPromises returns that view of a table.
func NewPromises(t *Table) Promises { return Promises{table: t} }

// promisedFeed is a feed's part in the promises.
type promisedFeed struct {
	pace feedback.SlotPace
	// reached has what each promised slot's consumer is known to have confirmed. It outlasts the slot.
	reached map[catalog.Promise]protocol.LSN
	// limit is the least of reached, or MaxLSN if that is empty. It is zero if it has to be worked out.
	limit protocol.LSN
}

func (t *Table) promisedLocked(id feedback.FeedID) *promisedFeed {
	if t.promised[id] == nil {
		t.promised[id] = &promisedFeed{reached: map[catalog.Promise]protocol.LSN{}}
	}
	return t.promised[id]
}

// loadPromises puts the stored promises in force.
func (t *Table) loadPromises() error {
	record, err := t.options.Catalog.Ledger()
	for _, promise := range record.Promises {
		t.promisedLocked(promise.Feed).reached[promise] = 0
	}
	return err
}

// Promised returns how far the promises let a feed be acknowledged, which is MaxLSN if it has none. It must be called
// before each acknowledgement, with the position that is wanted.
func (c Claims) Promised(id feedback.FeedID, pace feedback.SlotPace) protocol.LSN {
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	feed := t.promisedLocked(id)
	first := feed.pace.Wanted == 0
	feed.pace = feedback.SlotPace{Wanted: max(feed.pace.Wanted, pace.Wanted), Margin: pace.Margin}
	if feed.limit < pace.Wanted {
		feed.limit = protocol.MaxLSN
		for promise, pos := range feed.reached {
			if e := t.slots[promise.Slot]; e != nil && e.Fed() && e.Logical.Gate == promise.Gate {
				pos = e.Flushed
				feed.reached[promise] = pos
			}
			feed.limit = min(feed.limit, pos)
		}
	}
	if first && pace.Wanted != 0 || feed.limit < pace.Wanted {
		t.promisesDue.Raise()
	}
	return feed.limit
}

// Due has a value whenever a promise holds a feed back, or a feed has begun to stream.
func (p Promises) Due() <-chan struct{} { return p.table.promisesDue }

// Standing is a slot as the ledger is to have it.
type Standing struct {
	Info
	// Promise is zero if the slot gets none.
	Promise catalog.Promise
}

// Make returns the permanent slots by name, each with the promise that it can have now, and puts those promises in
// force. barred says which slots get no new one. It must not call the table.
func (p Promises) Make(barred func(protocol.SlotName) bool) (standings []Standing) {
	t := p.table
	t.mu.Lock()
	for _, e := range t.slots {
		if e.owner != nil || e.Phase.Tombstone() && e.Phase != feedback.SlotUpstream {
			continue
		}
		standing := Standing{Info: t.infoLocked(e)}
		if e.Fed() && !e.Unproven() {
			standing.Promise = t.promiseLocked(e, barred(e.Name))
		}
		standings = append(standings, standing)
	}
	t.mu.Unlock()
	slices.SortFunc(standings, func(a, b Standing) int { return cmp.Compare(a.Name, b.Name) })
	return standings
}

// promiseLocked puts a promise in force for the last feed of a slot's route that can keep one.
func (t *Table) promiseLocked(e *entry, barred bool) catalog.Promise {
	settings := t.options.Config.Upstream
	counted := len(settings.AckSlots) == 0 || slices.Contains(settings.AckSlots, e.Name)
	ids := []feedback.FeedID{e.Logical.Feed}
	for _, leg := range slices.Backward(e.Logical.Legs) {
		ids = append(ids, leg.Feed)
	}
	for _, id := range ids {
		if f := t.options.Feeds.Get(id); f == nil || f.Record().Phase != feedback.FeedReceiving {
			continue
		}
		feed, promise := t.promisedLocked(id), catalog.Promise{Slot: e.Name, Gate: e.Logical.Gate, Feed: id}
		facts := feedback.Promising{
			SlotPace: feed.pace, Position: e.Flushed, Behind: t.gateOf(e.Slot).HoldsBack(),
			Awaited: counted && settings.Ack == feedback.AckDownstream,
		}
		_, facts.Promised = feed.reached[promise]
		facts.Promised = facts.Promised && e.Logical.Rewound == 0
		if facts.Holds() && (facts.Promised || !barred) {
			feed.reached[promise], feed.limit = e.Flushed, min(feed.limit, e.Flushed)
			return promise
		}
	}
	return catalog.Promise{}
}

// KeepOnly ends all promises but the given ones. The upstream's ledger must have no others.
func (p Promises) KeepOnly(kept map[catalog.Promise]bool) {
	t := p.table
	t.mu.Lock()
	defer t.mu.Unlock()
	for id, feed := range t.promised {
		before := len(feed.reached)
		maps.DeleteFunc(feed.reached, func(promise catalog.Promise, _ protocol.LSN) bool { return !kept[promise] })
		switch f := t.options.Feeds.Get(id); {
		case f == nil:
			delete(t.promised, id)
		case len(feed.reached) < before:
			feed.limit = 0
			f.ClaimsChanged.Raise()
		}
	}
}
