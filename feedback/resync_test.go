package feedback

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestASnapshotStandsForAPositionUnlessItIsTorn(t *testing.T) {
	snapshot := protocol.Snapshot{Xmin: 10, Xmax: 20, Running: []protocol.FullXID{10, 15}}
	for _, c := range []struct {
		name   string
		items  []Item
		unseen protocol.LSN
		torn   bool
	}{
		{"all seen", []Item{{XID: 9}, {XID: 19}}, 0, false},
		{"one that is running", []Item{{XID: 11}, {XID: 15}, {XID: 20}}, 2, false},
		{"one that was overtaken", []Item{{XID: 20}, {XID: 11}, {XID: 21}}, 1, true},
		{"no commits", []Item{{XID: 15, Phase: Prepare}, {}, {XID: 10, Phase: RollbackPrepared}, {XID: 11}}, 0, false},
		{"a prepared one", []Item{{XID: 15, Phase: CommitPrepared}, {XID: 12, Phase: RollbackPrepared}}, 1, false},
	} {
		cut := SnapshotCut{Snapshot: snapshot}
		for i, item := range c.items {
			item.Position = protocol.LSN(i + 1)
			cut = cut.With(item)
		}
		if cut.Unseen != c.unseen || cut.Torn != c.torn {
			t.Errorf("%s: got %+v", c.name, cut)
		}
	}
}

func TestAStandbysSnapshotDoesNotSayWhatIsRunning(t *testing.T) {
	for _, c := range []struct {
		name   string
		xids   []protocol.XID
		unseen protocol.LSN
		torn   bool
	}{
		{"replayed before, or older than all that run", []protocol.XID{15, 9}, 0, false},
		{"replayed meanwhile, or not", []protocol.XID{11, 15}, 2, true},
		{"after one that is not seen", []protocol.XID{11, 20, 15}, 2, false},
	} {
		cut := SnapshotCut{Snapshot: protocol.Snapshot{Xmin: 10, Xmax: 20}, Replayed: 2}
		for i, xid := range c.xids {
			cut = cut.With(Item{Position: protocol.LSN(i + 1), XID: xid})
		}
		if cut.Unseen != c.unseen || cut.Torn != c.torn {
			t.Errorf("%s: got %+v", c.name, cut)
		}
	}
}

func TestTheWayOfAResync(t *testing.T) {
	delayed, atGap := Policy{Delay: time.Hour}, Gate{Hold: Hold{Position: 1, Gap: Gap{Cause: "a table is missing"}}}
	for i, c := range []struct {
		facts ResyncFacts
		want  ResyncWay
	}{
		{ResyncFacts{SomeTables: true, Policy: Policy{Hold: []Match{{MinRows: 1}}}}, MendLive},
		{ResyncFacts{PassDelay: true, Skips: true, UndoSkips: true}, MendLive},
		{ResyncFacts{Broken: true}, Revive},
		{ResyncFacts{Gate: atGap}, Revive},
		{ResyncFacts{Policy: delayed, PassDelay: true}, Revive},
		{ResyncFacts{Broken: true, SomeTables: true}, RefuseOneTable},
		{ResyncFacts{Broken: true, Policy: delayed}, RefuseDelay},
		{ResyncFacts{Gate: Gate{Paused: true}}, RefuseDelay},
		{ResyncFacts{Gate: Gate{Hold: Hold{Position: 1}}}, RefuseDelay},
		{ResyncFacts{Broken: true, Skips: true}, RefuseSkips},
		{ResyncFacts{Gate: Gate{Skipped: true}, PassDelay: true}, RefuseSkips},
	} {
		if got := c.facts.Way(); got != c.want {
			t.Errorf("case %d: got %s, want %s", i, got, c.want)
		}
	}
}

func TestResyncsComeAtABoundedRate(t *testing.T) {
	now := time.Now()
	for i, c := range []struct {
		pace             ResyncPace
		unfinished, want bool
	}{
		{ResyncPace{}, false, true},
		{ResyncPace{Started: now.Add(-9 * time.Minute)}, false, false},
		{ResyncPace{Started: now.Add(-9 * time.Minute)}, true, true},
		{ResyncPace{Started: now.Add(-9 * time.Minute), Tried: now.Add(-time.Hour)}, true, false},
		{ResyncPace{Started: now.Add(-time.Hour), Tried: now.Add(-time.Second)}, false, false},
		{ResyncPace{Started: now.Add(-time.Hour), Tried: now.Add(-time.Minute)}, false, true},
	} {
		if got := c.pace.Due(c.unfinished, now); got != c.want {
			t.Errorf("case %d: got %t", i, got)
		}
	}
}

func TestHashRangesGrowWithTheRootOfTheRows(t *testing.T) {
	for rows, want := range map[float64]int{-1: 1, 0: 1, 100: 32, 5e6: 8192, 1e12: MaxHashRanges} {
		if got := HashRanges(rows); got != want {
			t.Errorf("%g rows: got %d, want %d", rows, got, want)
		}
	}
}

func TestASlowResyncHoldsTheNextUpForAMinute(t *testing.T) {
	now := time.Now()
	recent, old := now.Add(-59*time.Second), now.Add(-time.Minute)
	for i, c := range []struct {
		running []time.Time
		want    bool
	}{
		{nil, true},
		{[]time.Time{recent}, false},
		{[]time.Time{old, recent}, false},
		{[]time.Time{old, old, old}, true},
		{[]time.Time{old, old, old, old}, false},
	} {
		if got := RoomForResync(c.running, now); got != c.want {
			t.Errorf("case %d: got %t", i, got)
		}
	}
}
