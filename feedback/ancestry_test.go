package feedback

import "testing"

func TestAnAncestryTellsAnOlderCopyFromARestart(t *testing.T) {
	stamp := func(epoch, run, writes uint64) Stamp {
		return Stamp{Generation: 1, Epoch: epoch, Run: run, Writes: writes}
	}
	ancestry := Ancestry{}.With(Stamp{}).With(stamp(1, 11, 2)).With(stamp(1, 11, 5)).With(stamp(2, 22, 900))
	long := ancestry
	for i := range uint64(maxAncestry) {
		long = long.With(stamp(3+i, 100+i, 1))
	}
	if len(ancestry) != 2 || len(long) != maxAncestry {
		t.Fatalf("the ancestries have %d and %d runs", len(ancestry), len(long))
	}
	for name, c := range map[string]struct {
		ancestry Ancestry
		copied   Stamp
		lacks    bool
	}{
		"a new mirror":                           {ancestry, Stamp{}, false},
		"a mirror that has all":                  {ancestry, stamp(2, 22, 900), false},
		"a mirror that missed a restart":         {ancestry, stamp(1, 11, 4), false},
		"a copy from the middle of a run":        {ancestry, stamp(1, 11, 6), true},
		"a copy that has made many writes since": {ancestry, stamp(2, 33, 1), true},
		"a copy from before any stamp":           {nil, stamp(1, 11, 1), true},
		"a mirror of the relay before":           {ancestry, Stamp{Epoch: 9, Run: 99, Writes: 1}, false},
		"a mirror from a forgotten run":          {long, stamp(2, 22, 900), false},
		"an unknown run among the remembered":    {long, stamp(3, 33, 1), true},
	} {
		if got := c.ancestry.Lacks(c.copied, 1); got != c.lacks {
			t.Errorf("%s: Lacks is %t", name, got)
		}
	}
}
