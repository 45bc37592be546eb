package feedback

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/walrelay/walrelay/protocol"
)

func TestSpansBehaveAsSetsOfPositions(t *testing.T) {
	position := rapid.Map(rapid.IntRange(0, 20), func(n int) protocol.LSN { return protocol.LSN(n) })
	span := rapid.Custom(func(t *rapid.T) Span { return Span{From: position.Draw(t, "from"), To: position.Draw(t, "to")} })
	has := func(spans []Span, pos protocol.LSN) (found bool) {
		for _, s := range spans {
			found = found || s.From <= pos && pos < s.To
		}
		return found
	}
	rapid.Check(t, func(t *rapid.T) {
		a, b, whole := rapid.SliceOf(span).Draw(t, "a"), rapid.SliceOf(span).Draw(t, "b"), span.Draw(t, "whole")
		union := Union(a...)
		shared, gaps := union.Within(b...), union.Gaps(whole)
		for pos := range protocol.LSN(21) {
			if union.Has(pos) != has(a, pos) || shared.Has(pos) != (has(a, pos) && has(b, pos)) ||
				gaps.Has(pos) != (has([]Span{whole}, pos) && !has(a, pos)) {
				t.Fatalf("at %d: union %v, shared %v, gaps %v", pos, union, shared, gaps)
			}
		}
		for _, spans := range []Spans{union, shared, gaps} {
			for i, s := range spans {
				if s.From >= s.To || i > 0 && spans[i-1].To >= s.From {
					t.Fatalf("%v is not in order, or has spans that are empty or touch", spans)
				}
			}
		}
	})
}

func TestAStepBackHasWholeSegments(t *testing.T) {
	const mb = 1 << 20
	for name, c := range map[string]struct {
		to, from protocol.LSN
		limit    uint64
	}{
		"as many as fit":           {to: 1, limit: 3*mb + 5, from: 7 * mb},
		"at least one":             {to: 1, limit: 0, from: 9 * mb},
		"no further than needed":   {to: 8*mb + 5, limit: 64 * mb, from: 8 * mb},
		"not before the first one": {to: 1, limit: 64 * mb, from: 0},
	} {
		if got, want := StepBack(10*mb, c.to, mb, c.limit), (Span{From: c.from, To: 10 * mb}); got != want {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
}
