package catalog

import (
	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

var ledgerKey = recordKey{kind: kindLedger}

// Ledger is what the relay remembers of its ledger on the upstream, and of a recovery from an earlier one.
type Ledger struct {
	// Written says that the upstream may have a ledger of this relay's.
	Written bool `json:"written,omitzero"`
	// Promises has each promise that the upstream's ledger may have. One is stored before it is made, and removed after it
	// has been withdrawn.
	Promises []Promise `json:"promises,omitempty"`
	// Replaces are the lineages of the lost relays that this one was recovered from, oldest first.
	Replaces []uint64 `json:"replaces,omitempty"`
	// Leftovers are a lost relay's feeds whose upstream slots are yet to be dropped.
	Leftovers []feedback.FeedID `json:"leftovers,omitempty"`
}

// Promise says that a feed's upstream slot does not pass what a slot's consumer has confirmed.
type Promise struct {
	Slot protocol.SlotName `json:"slot"`
	// Gate tells the slot from a later one of its name.
	Gate GateID          `json:"gate"`
	Feed feedback.FeedID `json:"feed"`
}

// Recovery is set on a slot that was made anew after the relay was lost. It is immutable.
type Recovery struct {
	feedback.Recovery
	// Key is what the slot's consumer last asked for, if that is known and the slot has no feed yet.
	Key *FeedKey `json:"key,omitempty"`
}

// AwaitsFeed reports whether the slot is a recovered one whose changes a leftover slot on the upstream still keeps.
func (s Slot) AwaitsFeed() bool { return s.Recovery != nil && s.Recovery.Seed != 0 }

// Unproven reports whether the slot is a recovered one that may stand past its consumer.
func (s Slot) Unproven() bool { return s.Recovery != nil && !s.Recovery.Proven() }

// HeldFor says why a recovered slot's consumer cannot go on, or returns "".
func (s Slot) HeldFor() string {
	if s.Recovery == nil {
		return ""
	}
	return s.Recovery.Held
}

// Shown returns the position that clients are told. Some start from there, so it must never be past the consumer.
func (s Slot) Shown() protocol.LSN {
	if s.Unproven() && !s.Invalidated || s.AwaitsFeed() {
		return max(s.Recovery.Known, 1)
	}
	return s.Flushed
}

// Ledger returns the record of the ledger, which is zero at first.
func (c *Catalog) Ledger() (Ledger, error) { return getRecord[Ledger](c, ledgerKey) }

// PutLedger replaces the record of the ledger.
func (c *Catalog) PutLedger(l Ledger) error { return putRecord(c, ledgerKey, l) }

// Recovered is the first state of a relay that takes a lost one's place.
type Recovered struct {
	Upstream Upstream
	Ledger   Ledger
	// Role is nil if the relay is to begin like any new one.
	Role *Role
	// LastFeed is the highest number that the lost relay is known to have given to a feed.
	LastFeed feedback.FeedID
	Slots    []Slot
	Gates    []Gate
	Rules    feedback.Rulebook
	Audit    []AuditEntry
}

// PutRecovered stores that state in an unused catalog, all or none.
func (c *Catalog) PutRecovered(r Recovered) error {
	list := SlotChanges{Put: r.Slots}.list()
	addRecord(&list, upstreamKey, r.Upstream)
	addRecord(&list, ledgerKey, r.Ledger)
	addRecord(&list, rulesKey, r.Rules)
	addRecord(&list, feedSerialKey, feedSerial{Last: r.LastFeed})
	if r.Role != nil {
		addRecord(&list, roleKey, r.Role.record())
	}
	for _, gate := range r.Gates {
		addRecord(&list, gateKey(gate.ID), gate)
	}
	return c.commitAudited(list, r.Audit)
}
