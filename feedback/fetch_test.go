package feedback

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestFetchTellsAGapFromTheEnd(t *testing.T) {
	const mb = 1 << 20
	// Timeline 3 leaves timeline 1 in segment 6. The spool has segments 4 to 8, and 100 bytes of segment 9.
	history := protocol.History{{ID: 1}, {ID: 3, Begin: 6*mb + 50}}
	spool := Fetch{History: history, SegmentSize: mb, Start: 4 * mb, End: 9*mb + 100}
	for name, c := range map[string]struct {
		timeline       protocol.TimelineID
		segment, local protocol.LSN
		fill           uint64
		reach          Reach
	}{
		"whole":                             {1, 5, 0, mb, ReachesOn},
		"whole, and the server has it too":  {1, 5, mb, mb, ReachesOn},
		"trimmed":                           {1, 3, 0, 0, ReachesGap},
		"trimmed, and the server has it":    {1, 3, mb, 0, ReachesOn},
		"trimmed, and the server has part":  {1, 3, 500, 0, ReachesGap},
		"trimmed, before its timeline":      {3, 3, 0, 0, ReachesOn},
		"the fork under the old timeline":   {1, 6, 0, 50, ReachesFork},
		"the fork under the new timeline":   {3, 6, 0, mb, ReachesOn},
		"the old timeline past the fork":    {1, 7, 0, 0, ReachesFork},
		"a rival timeline":                  {2, 7, 0, 0, ReachesOn},
		"a newer timeline":                  {4, 7, 0, 0, ReachesEnd},
		"the last":                          {3, 9, 0, 100, ReachesEnd},
		"the last, and the server has less": {3, 9, 50, 100, ReachesEnd},
		"the last, and the server has more": {3, 9, 500, 0, ReachesEnd},
		"past the end":                      {3, 10, 0, 0, ReachesEnd},
		"past the end, and the server has":  {3, 10, mb, 0, ReachesOn},
	} {
		f := spool
		f.Timeline, f.Segment = c.timeline, c.segment*mb
		if c.local != 0 {
			f.Local = f.Segment + c.local
		}
		if fill, reach := f.Plan(); fill != c.fill || reach != c.reach {
			t.Errorf("%s: got %d bytes and %q, want %d and %q", name, fill, reach, c.fill, c.reach)
		}
	}
}
