package feedback

import (
	"testing"

	"pgregory.net/rapid"
)

func TestTheDefaultBudgetHoldsTheDefaultLimits(t *testing.T) {
	const b = MemoryBudget(DefaultMemory)
	if !b.Fits(MemoryUsers{Feeds: MaxFeeds, Sessions: 2000}) || b.Fits(MemoryUsers{Feeds: MaxFeeds, Sessions: 2600}) ||
		!MemoryBudget(MinMemory).Fits(MemoryUsers{Feeds: 16, Sessions: 100}) {
		t.Error("the budgets do not hold what the manual says")
	}
	for nth, want := range map[int]uint64{1: 4 << 20, 2: 4 << 20, 3: 2 << 20, 8: 1 << 20, 9: 512 << 10, 64: 512 << 10} {
		if got := b.MemTable(nth); got != want {
			t.Errorf("feed %d gets a memtable of %d bytes, want %d", nth, got, want)
		}
	}
	for streams, want := range map[int]int{1: 128 << 10, 200: 64 << 10, 512: 32 << 10, 100_000: 16 << 10} {
		if got := b.WriteSize(streams); got != want {
			t.Errorf("%d streams write %d bytes at once, want %d", streams, got, want)
		}
	}
}

func TestTheDefaultBudgetFollowsTheControlGroup(t *testing.T) {
	for limit, want := range map[uint64]MemoryBudget{0: 512, 1 << 20: 512, 512: 384, 256: 192, 64: 128} {
		if got := DefaultMemoryWithin(limit << 20); got != want<<20 {
			t.Errorf("under %d MB the budget is %d MB, want %d", limit, got>>20, want)
		}
	}
}

func TestTheAdvisedBudgetIsEnough(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		feeds, sessions := rapid.IntRange(0, 2*MaxFeeds).Draw(t, "feeds"), rapid.IntRange(0, 100_000).Draw(t, "sessions")
		b := MemoryBudget(MinMemory).Needed(MemoryUsers{Feeds: feeds, Sessions: sessions})
		users := MemoryUsers{Feeds: feeds, Sessions: sessions}
		if !b.Fits(users) || b.Turns() < 1 || b.Backfills() < 1 || b.HeapLimit() >= int64(b) {
			t.Fatalf("%d bytes were advised", b)
		}
	})
}

func TestALargeHeapKeepsLessGarbage(t *testing.T) {
	for live, want := range map[uint64]int{0: 100, 64 << 20: 100, 100 << 20: 50, 129 << 20: 25, 1 << 40: 25} {
		if got := GarbagePercent(live); got != want {
			t.Errorf("%d live bytes may grow by %d%%, want %d%%", live, got, want)
		}
	}
}
