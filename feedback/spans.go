package feedback

import (
	"cmp"
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// Span is the positions [From, To) of a log.
type Span struct {
	From protocol.LSN `json:"from"`
	To   protocol.LSN `json:"to"`
}

// Spans are spans in order, none of which is empty or touches another. They are immutable.
type Spans []Span

// Union returns the positions that any of some spans has.
func Union(spans ...Span) (union Spans) {
	byStart := func(a, b Span) int { return cmp.Compare(a.From, b.From) }
	for _, s := range slices.SortedFunc(slices.Values(spans), byStart) {
		switch last := len(union) - 1; {
		case s.From >= s.To:
		case last >= 0 && s.From <= union[last].To:
			union[last].To = max(union[last].To, s.To)
		default:
			union = append(union, s)
		}
	}
	return union
}

// Within returns the positions that others has too.
func (s Spans) Within(others ...Span) Spans {
	var shared []Span
	for _, other := range Union(others...) {
		for _, own := range s {
			shared = append(shared, Span{From: max(own.From, other.From), To: min(own.To, other.To)})
		}
	}
	return Union(shared...)
}

// Gaps returns the positions of whole that s lacks.
func (s Spans) Gaps(whole Span) Spans {
	var gaps []Span
	for _, own := range s.Within(whole) {
		gaps, whole.From = append(gaps, Span{From: whole.From, To: own.From}), own.To
	}
	return Union(append(gaps, whole)...)
}

// Next returns the span that has a position, or else the first one after it.
func (s Spans) Next(pos protocol.LSN) (next Span, found bool) {
	for _, own := range s {
		if pos < own.To {
			return own, true
		}
	}
	return Span{}, false
}

// Has reports whether one of the spans has a position.
func (s Spans) Has(pos protocol.LSN) bool {
	next, found := s.Next(pos)
	return found && next.From <= pos
}

// StepBack returns the whole segments that a log is to fetch next, so that its start comes to reach a position. They
// are at most limit bytes, or else one segment.
func StepBack(start, to protocol.LSN, size protocol.SegmentSize, limit uint64) Span {
	step := max(size.Floor(protocol.LSN(limit)), protocol.LSN(size))
	return Span{From: max(size.Floor(to), start-min(start, step)), To: start}
}
