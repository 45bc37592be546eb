package feedback

import (
	"slices"
	"testing"
)

func TestLargeItemsLieOutsideTheLimitAsFarAsTheVolumeHasRoom(t *testing.T) {
	// The feeds may retain 600, and pause past 800.
	budget := DiskBudget{Limit: 800, Feeds: 2}
	open := func(size uint64) LargeItems { return LargeItems{Open: size} }
	for name, c := range map[string]struct {
		spare   uint64
		history uint64
		items   [2]LargeItems
		counted []uint64
		refused FeedID
	}{
		"an open item":             {5000, 100, [2]LargeItems{open(2000)}, []uint64{100, 100}, 0},
		"a finished and an open":   {5000, 100, [2]LargeItems{{Open: 900, Finished: 2000}}, []uint64{100, 100}, 0},
		"the excess counts":        {500, 100, [2]LargeItems{open(900)}, []uint64{500, 100}, 0},
		"but costs no history":     {500, 100, [2]LargeItems{open(901)}, []uint64{100, 100}, 1},
		"unless it may still fit":  {50, 100, [2]LargeItems{open(600)}, []uint64{650, 100}, 0},
		"and it pauses nobody":     {50, 300, [2]LargeItems{open(251)}, []uint64{300, 300}, 1},
		"the larger of two yields": {500, 100, [2]LargeItems{open(450), open(460)}, []uint64{100, 100}, 2},
		"a laggard is no item":     {50, 500, [2]LargeItems{open(10)}, []uint64{500, 500}, 0},
	} {
		var usage SpoolUsage
		for i, large := range c.items {
			size := c.history + large.Open + large.Finished
			usage.Feeds = append(usage.Feeds, FeedUsage{ID: FeedID(i + 1), LogUsage: LogUsage{Size: size}, Large: large})
		}
		budget.Spare = c.spare
		counted, rooms := budget.Exempt(usage, false)
		sizes := []uint64{counted.Feeds[0].Size, counted.Feeds[1].Size}
		if !slices.Equal(sizes, c.counted) || rooms[1].Refused != (c.refused == 1) || rooms[2].Refused != (c.refused == 2) {
			t.Errorf("%s: the feeds count %v, and their rooms are %+v", name, sizes, rooms)
		}
	}
}

func TestAnOversizeItemIsRetainedOnlyWithinTheLimit(t *testing.T) {
	for size, trimmed := range map[uint64]bool{500: false, 2000: true} {
		usage, _ := DiskBudget{Limit: 800, Feeds: 1, Spare: 5000}.Exempt(SpoolUsage{Limit: 600, Feeds: []FeedUsage{{
			ID: 1, LogUsage: LogUsage{Start: 1, End: 90, Size: size, Need: Need{Oldest: 80}},
			Large: LargeItems{Finished: size, FinishedEnd: 50},
		}}}, false)
		if plan := usage.Plan(); (plan.Starts[1] == 50) != trimmed || plan.FeedsFull {
			t.Errorf("with an item of %d bytes the plan is %+v", size, plan)
		}
	}
}

func TestARefusedItemIsRetriedOnlyWithClearlyMoreRoom(t *testing.T) {
	refusal := ItemRoom{Size: 400, Room: 500}
	if (ItemRoom{Room: 600}).WorthRetrying(refusal) || !(ItemRoom{Room: 601}).WorthRetrying(refusal) {
		t.Error("a retry does not begin at a quarter of the item more")
	}
}
