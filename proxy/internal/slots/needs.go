package slots

import (
	"cmp"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Needs says what must stay of each log. The WAL log's number is zero.
type Needs map[feedback.FeedID]feedback.Need

// firmness says what it takes for a claim on a log to give way.
type firmness int

const (
	// whileRoom gives way as spool.retain does.
	whileRoom firmness = iota
	// untilEvicted gives way only by an eviction.
	untilEvicted
	// always never gives way.
	always
)

// lower takes in that a slot needs its logs from its position on.
func (n Needs) lower(s catalog.Slot, firm firmness) {
	ids := s.Feeds()
	if s.Logical == nil {
		ids = []feedback.FeedID{0}
	}
	for _, id := range ids {
		pos, need := s.Flushed, n[id]
		if s.Logical != nil {
			pos = s.Needs(id)
		}
		switch firm {
		case whileRoom:
			need.Restorable = older(need.Restorable, pos)
		case untilEvicted:
			need.Oldest = older(need.Oldest, pos)
		case always:
			need.Oldest, need.Waiting = older(need.Oldest, pos), older(need.Waiting, pos)
		}
		n[id] = need
	}
}

// older returns the lower of two positions, of which zero is none.
func older(a, b protocol.LSN) protocol.LSN { return min(cmp.Or(a, b), cmp.Or(b, a)) }

// Needs returns what the slots and streams need now, and would after a crash or a restore.
func (c Claims) Needs() Needs {
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	return c.table.needsLocked()
}

func (t *Table) needsLocked() Needs {
	needs := Needs{}
	var kept []feedback.Span
	claim := func(s catalog.Slot) {
		switch {
		case s.Flushed == 0:
		case s.Parking.Set():
			kept = append(kept, t.keptFor(s.Parking, s.Flushed))
		case t.QuotaOf(s).Evicts():
			needs.lower(s, untilEvicted)
		case s.Name == "": // PostgreSQL keeps nothing for a stream without a slot. What it still has, the stream gets.
			needs.lower(s, whileRoom)
		default:
			needs.lower(s, always)
		}
	}
	for _, e := range t.slots {
		for _, record := range e.versions() {
			claim(record)
		}
	}
	for _, d := range t.pending {
		claim(d.Slot)
	}
	for reserved := range t.reserved {
		needs.lower(*reserved, always)
	}
	for l := range t.leases {
		stream := l.walClaimLocked()
		claim(stream)
		if stream.Parking.Set() { // The more the spool has, the sooner this consumer is back in it.
			needs.lower(stream, whileRoom)
		}
	}
	for _, s := range t.dropped {
		needs.lower(s.Slot, whileRoom)
	}
	if len(kept) > 0 {
		need := needs[0]
		need.Kept = feedback.Union(kept...)
		needs[0] = need
	}
	return needs
}

// versions returns the records whose needs count for a slot: the one in force, the one that a crash would
// bring back, and the one in force at its stream's position. A consumer can confirm more than it has been sent.
func (e *entry) versions() [3]catalog.Slot {
	versions := [3]catalog.Slot{e.Slot, e.stored}
	if l := e.lease; l != nil && e.Fed() && !l.ended {
		versions[2] = e.Slot
		versions[2].Flushed = l.position()
	}
	return versions
}
