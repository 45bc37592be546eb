package slots

import (
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Moves is the view of the table that the jobs which move slots, between servers or between feeds, go by.
type Moves struct{ table *Table }

// NewMoves returns that view of a table.
func NewMoves(t *Table) Moves { return Moves{table: t} }

// Move is a slot as its life cycle sees it.
type Move struct {
	feedback.Move
	Record catalog.Slot
	// StreamSince is when the slot's stream began, and zero if it has none.
	StreamSince time.Time
}

// Of returns a slot's move. Its phase is SlotAbsent if there is no such slot.
func (m Moves) Of(name protocol.SlotName) Move {
	m.table.mu.Lock()
	defer m.table.mu.Unlock()
	if e := m.table.slots[name]; e != nil {
		return m.ofLocked(e)
	}
	return Move{}
}

// Pending returns the slots that have a step to take.
func (m Moves) Pending() (pending []Move) {
	m.table.mu.Lock()
	defer m.table.mu.Unlock()
	for _, e := range m.table.slots {
		if e.Phase == feedback.SlotOwned {
			continue
		}
		if move := m.ofLocked(e); move.Next() != (feedback.MoveStep{Action: feedback.MoveRest}) {
			pending = append(pending, move)
		}
	}
	return pending
}

func (m Moves) ofLocked(e *entry) Move {
	move := Move{Move: e.Move(), Record: e.Slot}
	move.Protected = e.Phase == feedback.SlotTakingOver && m.table.protectedLocked(e)
	if e.lease != nil {
		move.StreamSince = e.lease.since
	}
	return move
}

// protectedLocked reports whether the relay can stand in for a slot's original.
func (t *Table) protectedLocked(e *entry) bool {
	if e.Fed() {
		route := e.Logical.Route
		cover := t.options.Feeds.Share(route.Last()).Cover()
		return cover.Protects(route.Needs(route.Feed, e.Flushed), t.options.Config.Upstream.Ack)
	}
	if e.Namesake.Adopted { // Its claim has kept its WAL in the spool since then, but a promoted mirror can lack that.
		return !e.Invalidated && (e.Flushed == 0 || e.Flushed >= t.startLocked(0) || t.options.WAL.View().Has(e.Flushed))
	}
	l := e.lease
	if l == nil && e.Namesake.Followed { // The consumer has streamed from the relay, and need not come back for this.
		return !e.Invalidated && e.Flushed != 0 && e.Flushed >= t.startLocked(0)
	}
	return e.Logical == nil && l != nil && !e.Invalidated && feedback.Takeover{
		Status: l.status, HorizonReported: l.horizonReported,
		StreamingFor: t.options.Now().Sub(l.since), SpoolStart: t.startLocked(0),
	}.Protected()
}

// Note tells operators why a slot's move is not over, and reports whether that is news.
func (m Moves) Note(name protocol.SlotName, note string) (news bool) {
	m.table.mu.Lock()
	defer m.table.mu.Unlock()
	e := m.table.slots[name]
	if e == nil {
		return false
	}
	news, e.note = e.note != note, note
	return news
}

// HeldBack reports whether the consumer of a logical slot, which need not be in the table, is meant to be held back.
func (m Moves) HeldBack(name protocol.SlotName) bool {
	t := m.table
	policy, record := t.Rules().For(name).Policy, t.Record(name)
	if record.Logical == nil {
		return policy.Delay > 0 || len(policy.Hold) > 0
	}
	// An operator who releases a slot gives up its hold rules.
	released := record.Phase == feedback.SlotReleased || record.Phase == feedback.SlotForwarded
	return t.gateOf(record).HoldsBack() || len(policy.Hold) > 0 && !released
}

// Outgrown returns the slots whose routes Prune would shorten.
func (m Moves) Outgrown() (names []protocol.SlotName) {
	m.table.mu.Lock()
	defer m.table.mu.Unlock()
	for name, e := range m.table.slots {
		if _, _, shorter := m.prunedLocked(e); shorter {
			names = append(names, name)
		}
	}
	return names
}

// Prune forgets the legs that a slot's consumer has passed, and the spare routes that it
// has confirmed past or that have failed. The caller has the slot locked.
func (m Moves) Prune(name protocol.SlotName) error {
	return m.table.update(func(tx *Tx) error {
		d := tx.Slot(name)
		if route, spares, shorter := m.prunedLocked(d.entry); shorter {
			d.Reroute(func(next *catalog.Subscription) { next.Route, next.Spares = route, spares })
		}
		return nil
	})
}

func (m Moves) prunedLocked(e *entry) (route feedback.Route, spares feedback.Spares, shorter bool) {
	if !e.Fed() {
		return route, nil, false
	}
	pos := e.Flushed
	if e.lease != nil {
		pos = min(pos, e.lease.position())
	}
	healthy := func(id feedback.FeedID) bool { return m.table.options.Feeds.Get(id).Healthy() }
	route, spares = e.Logical.From(pos), e.Logical.Spares.Keeping(e.Flushed, healthy)
	return route, spares, len(route.Legs) < len(e.Logical.Legs) || len(spares) < len(e.Logical.Spares)
}
