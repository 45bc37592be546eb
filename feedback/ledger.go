package feedback

import (
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// LedgerEntry is what the ledger on the upstream says of one slot. It is all that is known of the slot once the relay's
// directory is lost.
type LedgerEntry struct {
	Name protocol.SlotName `json:"name"`
	// Database is empty for a physical slot.
	Database string          `json:"database,omitzero"`
	Plugin   protocol.Plugin `json:"plugin,omitzero"`
	// From is a position that the consumer had confirmed when the ledger was written.
	From protocol.LSN `json:"from,omitzero"`
	// Timeline is the one that From lies on, if that is not the ledger's: a feed follows a promotion after the WAL.
	Timeline protocol.TimelineID `json:"timeline,omitzero"`
	// Feed, unless it is zero, is a promise: that feed's upstream slot does not pass what the consumer has confirmed until
	// the ledger has been written again. So the ledger need not be written while consumers keep up.
	Feed FeedID `json:"feed,omitzero"`
	// Key counts from one among the ledger's keys. It is zero if the slot's key is not known.
	Key int `json:"key,omitzero"`
	// Named says that the entry is not from a ledger. An operator has named the slot, and nothing else is known of it.
	Named bool `json:"-"`
	// Moving says that the upstream's slot of the same name, if there is one, is the consumer's too.
	Moving bool `json:"moving,omitzero"`
	// Broken says that the consumer could not go on from the slot.
	Broken bool `json:"broken,omitzero"`
	// Xmins says that a physical slot's consumer gives hot standby feedback.
	Xmins      bool         `json:"xmins,omitzero"`
	Failover   bool         `json:"failover,omitzero"`
	TwoPhaseAt protocol.LSN `json:"two_phase_at,omitzero"`
	Fork       Fork         `json:"fork,omitzero"`
	Quota      OwnQuota     `json:"quota,omitzero"`
	// Gate is the gate that the slot gets back. See Gate.ForLedger.
	Gate Gate `json:"gate,omitzero"`
	// ID tells a logical slot from an earlier one of its name, whose From would give the consumer changes from before it.
	ID uint64 `json:"id,omitzero"`
}

// PauseCause says why a logical slot comes back paused under the new relay's policy, or returns "" if it does not.
func (e LedgerEntry) PauseCause(p Policy) string {
	switch {
	case e.Gate.Paused:
		return "it had a pause, a stop point, a hold or skips"
	case slices.ContainsFunc(p.Hold, func(m Match) bool { return m.Op == protocol.OpSchema }):
		return "its hold cannot see a schema change from before the recovery" // The consumer's shapes are lost.
	}
	return ""
}

// ledgerStride is how far a slot may move before its entry is written again. It bounds the WAL that a recovery fetches
// for nothing.
const ledgerStride = 256 << 20

// Outdates reports whether the ledger must be written again to have this entry in place of an earlier one.
func (e LedgerEntry) Outdates(earlier LedgerEntry) bool {
	moved := e.From < earlier.From || e.From-earlier.From > ledgerStride || earlier.From == 0 && e.From != 0
	e.From = earlier.From
	return moved || e != earlier
}

// ForLedger returns what outlasts the relay of a gate. The ledger has no room for skips, and a recovery may decode
// other items. So whatever keeps an item from the consumer becomes a pause, which an operator ends.
//
// skipsAhead says that the gate has skips past what the consumer has confirmed, and skips that it has any.
func (g Gate) ForLedger(skipsAhead, skips bool) Gate {
	return Gate{
		OwnDelay: g.OwnDelay, Delay: g.Delay, Revived: g.Revived, Skipped: g.Skipped || skips,
		Paused: g.Paused || g.Stop.Set() || g.Hold.Set() || skipsAhead,
	}
}

// SlotPace is how a feed's upstream slot moves.
type SlotPace struct {
	// Wanted is the furthest that the slot stands or was to be acknowledged. It is zero before the feed's first stream.
	Wanted protocol.LSN
	// Margin says that the slot waits for the consumers that are not behind on purpose.
	Margin bool
}

// Promising has the facts that decide whether the ledger promises a slot that a feed will wait for it.
type Promising struct {
	SlotPace
	// Position is what the slot's consumer has confirmed.
	Position protocol.LSN
	// Behind says that the slot is behind on purpose, and Awaited that upstream.ack has the feed wait for it anyway.
	Behind, Awaited bool
	// Promised says that the ledger has this promise already.
	Promised bool
}

// Holds reports whether to promise. A promise never delays an acknowledgement for longer than it takes to withdraw it,
// so it is made only where the feed would wait anyway.
func (p Promising) Holds() bool {
	if p.Wanted == 0 {
		return p.Promised
	}
	return p.Wanted <= p.Position && (p.Awaited || p.Margin && !p.Behind)
}

// maxPromisePause is the longest that a consumer which has caught up waits for a new promise.
const maxPromisePause = time.Minute

// Lapses counts how often a slot's consumer has fallen beyond the margin. Each time costs two writes of the ledger, so
// one that keeps doing so waits ever longer for the next promise.
type Lapses struct {
	Count int
	Last  time.Time
}

// With takes in another lapse. Those from long before it no longer count.
func (l Lapses) With(now time.Time) Lapses {
	if l.Over(now) {
		l.Count = 0
	}
	return Lapses{Count: l.Count + 1, Last: now}
}

// Over reports whether the lapses can be forgotten.
func (l Lapses) Over(now time.Time) bool { return now.Sub(l.Last) > 2*maxPromisePause }

// Barred reports whether it is too soon for a new promise. It never is after the first lapse.
func (l Lapses) Barred(now time.Time) bool {
	return now.Sub(l.Last) < min(time.Duration(l.Count-1)*time.Second, maxPromisePause)
}
