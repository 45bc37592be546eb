package feedback

import (
	"slices"
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestOnlyAFeedThatNoLiveSlotNeedsIsUnused(t *testing.T) {
	slot := []protocol.SlotName{"s"}
	for name, c := range map[string]struct {
		change          func(*FeedLife)
		unused, leaving bool
	}{
		"kept for a dropped slot": {unused: true, change: func(*FeedLife) {}},
		"with a complete leg":     {unused: true, change: func(f *FeedLife) { f.Use = FeedUse{Legs: slot, LegsUntil: 9} }},
		"with an incomplete leg":  {change: func(f *FeedLife) { f.Use = FeedUse{Legs: slot, LegsUntil: 11} }},
		"with a slot":             {change: func(f *FeedLife) { f.Use.Slots = slot }},
		"holding WAL for a leg":   {change: func(f *FeedLife) { f.Ack, f.Use.Legs = AckDownstream, slot }},
		"no longer kept":          {leaving: true, change: func(f *FeedLife) { f.Kept = false }},
		"failed":                  {leaving: true, change: func(f *FeedLife) { f.Healthy = false }},
		"stopped":                 {leaving: true, change: func(f *FeedLife) { f.Phase, f.Healthy = FeedRetiring, false }},
		"set aside":               {change: func(f *FeedLife) { f.Phase, f.Healthy = FeedSetAside, false }},
	} {
		life := FeedLife{Phase: FeedReceiving, Healthy: true, Kept: true, End: 10, Ack: AckSpool}
		c.change(&life)
		if life.Unused() != c.unused || life.Leaving() != c.leaving {
			t.Errorf("a feed %s: unused is %t, and leaving %t", name, life.Unused(), life.Leaving())
		}
	}
}

func TestTheFeedThatMattersLeastComesFirst(t *testing.T) {
	want := []UnusedFeed{{ID: 3}, {ID: 4}, {ID: 2, LastDrop: time.Unix(1, 0)}, {ID: 1, LastDrop: time.Unix(2, 0)}}
	got := slices.Clone(want)
	slices.Reverse(got)
	SortByWorth(got)
	if !slices.Equal(got, want) {
		t.Errorf("the order is %v", got)
	}
}

func TestShortfallKeepsTheHeadroomFree(t *testing.T) {
	for _, c := range []struct{ used, wanted, shortfall int }{{0, 1, 0}, {7, 0, 0}, {7, 1, 1}, {10, 0, 3}, {10, 1, 4}} {
		if got := (Occupancy{Used: c.used, Max: 10}).Shortfall(c.wanted); got != c.shortfall {
			t.Errorf("%+v: the shortfall is %d", c, got)
		}
	}
}
