package feedback

import (
	"cmp"
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// CopyFree has the stretches of a logical slot's stream in which no table copy of its subscriber can have ended.
//
// A subscriber leaves a table's changes before the end of its copy to the copy's own worker. It goes by each
// transaction's commit LSN, so it would apply some changes twice if they were grouped with later ones. Transactions
// are therefore grouped only within these stretches. The zero value has none.
type CopyFree struct {
	// Generation is the relay's. A successor may have missed the last copy, so it does not go by these stretches.
	Generation uint32 `json:"generation,omitzero"`
	// Since begins the stretch that lasts until the next copy. It is zero while a copy may be running.
	Since   protocol.LSN `json:"since,omitzero"`
	Earlier [3]Span      `json:"earlier,omitzero"`
}

// In returns the stretches that count for a relay of that generation.
func (c CopyFree) In(generation uint32) CopyFree {
	if c.Generation != generation {
		return CopyFree{Generation: generation}
	}
	return c
}

// Covers reports whether one stretch has all of a span.
func (c CopyFree) Covers(span Span) bool {
	return c.Since != 0 && c.Since <= span.From ||
		slices.ContainsFunc(c.Earlier[:], func(s Span) bool { return s.From <= span.From && span.To <= s.To })
}

// Interrupt returns the stretches once a copy has begun, no earlier than a position. Of those that the consumer has not
// passed, it keeps the longest.
func (c CopyFree) Interrupt(at, passed protocol.LSN) CopyFree {
	kept := Union(append(c.Earlier[:], Span{From: cmp.Or(c.Since, at), To: at})...).Within(Span{From: passed, To: at})
	slices.SortStableFunc(kept, func(a, b Span) int { return cmp.Compare(b.To-b.From, a.To-a.From) })
	next := CopyFree{Generation: c.Generation}
	copy(next.Earlier[:], kept)
	return next
}
