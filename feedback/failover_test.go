package feedback

import (
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestGuardWaitsForEnoughStandbys(t *testing.T) {
	first, second := protocol.History{{ID: 1}}, protocol.History{{ID: 1}, {ID: 2, Begin: 25}}
	g := Guard{}.Follow(first, "")
	for slot, flushed := range map[protocol.SlotName]protocol.LSN{"a": 10, "b": 20, "c": 30} {
		g, _ = g.Report(slot, 1, flushed)
	}
	g, _ = g.Report("c", 1, 5)  // It has restarted.
	g, _ = g.Report("a", 2, 99) // That is another history.
	promoted := g.Follow(second, "a")
	back, _ := promoted.Report("a", 2, 11)
	abc := []protocol.SlotName{"a", "b", "c"}
	for _, c := range []struct {
		guard  Guard
		wait   WaitFor
		safe   protocol.LSN
		holder protocol.SlotName
	}{
		{g, WaitFor{}, protocol.MaxLSN, ""},
		{g, WaitFor{Slots: abc}, 10, "a"},
		{g, WaitFor{Slots: abc, Any: 2}, 20, "b"},
		{g, WaitFor{Slots: abc, Any: 1}, 30, "c"},
		{g, WaitFor{Slots: []protocol.SlotName{"a", "missing"}}, 0, "missing"},
		{promoted, WaitFor{Slots: abc}, 20, "b"},
		{promoted, WaitFor{Slots: abc, Any: 3}, 20, "b"},
		{promoted, WaitFor{Slots: abc, Any: 1}, 25, "c"},
		{promoted, WaitFor{Slots: abc[:1]}, protocol.MaxLSN, ""},
		{back, WaitFor{Slots: abc}, 11, "a"},
	} {
		if safe, holder := c.guard.Safe(c.wait); safe != c.safe || holder != c.holder {
			t.Errorf("%+v: got %d for %q", c, safe, holder)
		}
	}
	if promoted.Shared(first) != 25 || promoted.Shared(second) != protocol.MaxLSN {
		t.Error("a feed on the old timeline is not limited to the fork")
	}
}

func TestACeilingLetsTheUpstreamShutDown(t *testing.T) {
	s := Summary{}.WithCeiling(70).WithCeiling(50).WithCeiling(protocol.MaxLSN)
	if got := s.Status(AckSpool, 100, false); got != (protocol.StandbyStatus{Write: 50, Flush: 50, Apply: 50}) {
		t.Errorf("got %+v", got)
	}
	if got := s.Status(AckSpool, 100, true); got != (protocol.StandbyStatus{Write: 100, Apply: 50}) {
		t.Errorf("an answer: got %+v", got)
	}
}

func TestResumingAfterAFork(t *testing.T) {
	cut, laterCut := Cut{At: 100, Lost: 120, End: 200}, Cut{At: 300, Lost: 310, End: 400}
	const refused = protocol.MaxLSN
	cleared := Fork{Cut: cut, Cleared: true, Stale: 115}
	for name, c := range map[string]struct {
		fork  Fork
		start protocol.LSN
		relay bool
		want  protocol.LSN
	}{
		"no cut":                    {start: 150, want: 150},
		"behind the fork":           {fork: Fork{}.With(cut, 90, 90), start: 80, want: 80},
		"at an idle position":       {fork: Fork{}.With(cut, 120, 90), start: 120, want: 100},
		"applied and not confirmed": {fork: Fork{}.With(cut, 90, 121), start: 130, want: refused},
		"sent and not applied":      {fork: Fork{}.With(cut, 90, 121), start: 80, want: 80},
		"sent, and it does not say": {fork: Fork{}.With(cut, 90, 121), want: refused},
		"confirmed":                 {fork: Fork{}.With(cut, 121, 121), start: 80, want: refused},
		"a relay that has cut":      {fork: Fork{}.With(cut, 121, 121), start: 100, relay: true, want: 100},
		"a relay that has not":      {fork: Fork{}.With(cut, 121, 121), start: 200, relay: true, want: refused},
		"away through two forks":    {fork: Fork{}.With(cut, 90, 121).With(laterCut, 90, 100), start: 130, want: refused},
		"back between two forks":    {fork: cleared.With(laterCut, 250, 250), start: 250, want: 250},
		"the stale position again":  {fork: cleared, start: 115, want: 0},
		"a position on the new one": {fork: cleared, start: 150, want: 150},
	} {
		got, next := c.fork.Resume(c.start, c.relay)
		if next.Refused {
			got = refused
		}
		if got != c.want || next.Diverged() != (got == refused) {
			t.Errorf("%s: got %d and %+v", name, got, next)
		}
	}
}

func TestPlanSync(t *testing.T) {
	at := func(pos protocol.LSN, change ...func(*ServerSlot)) ServerSlot {
		s := ServerSlot{Name: "s", Database: "db", Plugin: "pgoutput", Position: pos}
		for _, c := range change {
			c(&s)
		}
		return s
	}
	lost, active := func(s *ServerSlot) { s.Invalidated = true }, func(s *ServerSlot) { s.Active = true }
	physical := func(s *ServerSlot) { s.Database, s.Plugin = "", "" }
	twoPhase, elsewhere := func(s *ServerSlot) { s.TwoPhase = true }, func(s *ServerSlot) { s.Database = "other" }
	withXmin := func(s *ServerSlot) { s.Xmin = 7 }
	catalogXmin := func(xid protocol.XID) func(*ServerSlot) { return func(s *ServerSlot) { s.CatalogXmin = xid } }
	for _, c := range []struct {
		source, kept ServerSlot
		tenure       Tenure
		want         SyncPlan
	}{
		{at(50), ServerSlot{}, Wanted, SyncPlan{Step: CreateCopy, State: SyncWaiting}},
		{at(50), at(40), Created, SyncPlan{Step: AdvanceCopy, To: 50, State: SyncReady}},
		{at(500), at(40), Adopted, SyncPlan{Step: AdvanceCopy, To: 100, State: SyncReady}},
		{at(500), at(100), Created, SyncPlan{State: SyncReady}},
		{at(50, physical), at(40, physical, withXmin), Adopted, SyncPlan{Step: ClearXmins, State: SyncReady}},
		{at(50, physical), at(40, physical, catalogXmin(7)), Created, SyncPlan{Step: ClearXmins, State: SyncReady}},
		{at(30), at(40), Created, SyncPlan{State: SyncWaiting, Note: "has not passed"}},
		{at(50), at(40), Wanted, SyncPlan{State: SyncBlocked, Note: "did not create"}},
		{at(50), at(40, active), Created, SyncPlan{State: SyncBlocked, Note: "in use"}},
		{at(50), at(40, lost), Created, SyncPlan{Step: DropCopy, State: SyncWaiting, Note: "copy was invalidated"}},
		{at(50), at(40, lost), Adopted, SyncPlan{State: SyncBlocked, Note: "drop the slot"}},
		{at(50, lost), at(40), Created, SyncPlan{Step: DropCopy, State: SyncWaiting, Note: "primary was invalidated"}},
		{at(50, lost), ServerSlot{}, Created, SyncPlan{State: SyncBlocked, Note: "primary was invalidated"}},
		{at(50, twoPhase), ServerSlot{}, Wanted, SyncPlan{State: SyncBlocked, Note: "two-phase"}},
		{at(50, elsewhere), at(40), Created, SyncPlan{Step: DropCopy, State: SyncWaiting, Note: "another slot"}},
		{ServerSlot{}, at(40), Created, SyncPlan{Step: DropCopy, State: SyncWaiting, Note: "no longer has"}},
		{ServerSlot{}, at(40), Wanted, SyncPlan{Step: Forget}},
		{ServerSlot{}, ServerSlot{}, Created, SyncPlan{Step: Forget}},
	} {
		got := PlanSync(c.source, c.kept, c.tenure, 100)
		if strings.Contains(got.Note, c.want.Note) {
			got.Note = c.want.Note
		}
		if got != c.want {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
	passed := func(pos protocol.LSN, xmin, xminOfCopy protocol.XID) bool {
		return at(pos, catalogXmin(xmin)).Passed(at(40, catalogXmin(xminOfCopy)))
	}
	if passed(50, 7, 8) || passed(39, 8, 8) || !passed(40, 3, 1<<32-1) {
		t.Error("a source must pass both the position and the catalog_xmin, which wraps around")
	}
}
