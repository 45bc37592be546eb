package feedback

import "testing"

func TestDiskBudget(t *testing.T) {
	const mb = 1 << 20
	for _, c := range []struct {
		budget                DiskBudget
		lean                  bool
		feedFiles, retainable uint64
	}{
		{DiskBudget{Limit: 64 * mb}, true, 4 * mb, 48 * mb},
		{DiskBudget{Limit: 64 * mb, Feeds: 16}, true, mb / 4, 48 * mb},
		{DiskBudget{Limit: 2048 * mb, Feeds: 8}, false, 16 * mb, 1792 * mb},
		{DiskBudget{Limit: 2048 * mb, Feeds: 16}, true, 8 * mb, 1792 * mb},
	} {
		b := c.budget
		if b.Lean() != c.lean || b.FeedFiles() != c.feedFiles || b.Retainable() != c.retainable {
			t.Errorf("%+v: lean is %t, a feed's files get %d, and %d is retained", b, b.Lean(), b.FeedFiles(), b.Retainable())
		}
	}
	for used, want := range map[uint64]uint64{0: 32 * mb, 48 * mb: 8 * mb, 63 * mb: mb, 100 * mb: mb} {
		if got := (DiskBudget{Limit: 64 * mb}).Allowance(used); got != want {
			t.Errorf("with %d bytes used the allowance is %d, want %d", used, got, want)
		}
	}
	for size, want := range map[uint64]uint64{64 * mb: 48 * mb, 1024 * mb: 952 * mb, 8 * mb: 3 * mb} {
		if got := NewDiskBudget(size, 8*mb, size, 0).Limit; got != want {
			t.Errorf("of %d bytes the logs get %d, want %d", size, got, want)
		}
	}
	for maxSize, want := range map[uint64]int{0: 64, 64 * mb: 21, 191 * mb: 63, 192 * mb: 64, 1 << 40: 64} {
		if got := MaxFeedsWithin(maxSize); got != want {
			t.Errorf("%d bytes have room for %d feeds, want %d", maxSize, got, want)
		}
	}
}
