package guard

import (
	"testing"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

var (
	firstHistory    = protocol.History{{ID: 1}}
	promotedHistory = protocol.History{{ID: 1}, {ID: 2, Begin: 150}}
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newGuard returns a guard on the first timeline that waits for the slots a and b.
func newGuard(t *testing.T) *Guard {
	store, err := spool.Open(t.TempDir(), spool.Options{Log: zap.NewNop()})
	must(t, err)
	t.Cleanup(func() { must(t, store.Close()) })
	g, err := Open(feedback.WaitFor{Slots: []protocol.SlotName{"a", "b"}}, store.Catalog())
	must(t, err)
	must(t, g.Follow(firstHistory, ""))
	return g
}

func expectState(t *testing.T, state *State, position protocol.LSN, holder protocol.SlotName) {
	t.Helper()
	if state.Position != position || state.Holder != holder {
		t.Errorf("the guard is at %s for %q, want %s for %q", state.Position, state.Holder, position, holder)
	}
}

func TestOnlyProgressOfAListedSlotWakesWaiters(t *testing.T) {
	g := newGuard(t)
	g.Report("a", 1, 200)
	before, changed := g.State(), g.Changed()
	g.Report("stranger", 1, 300)
	g.Report("b", 2, 300)
	g.Report("a", 1, 100)
	g.Exempt("b", 2)
	select {
	case <-changed:
		t.Errorf("the state changed to %+v", g.State())
	default:
	}

	g.Report("b", 1, 100)
	select {
	case <-changed:
	default:
		t.Error("progress woke nobody")
	}
	expectState(t, g.State(), 100, "b")
	expectState(t, before, 0, "b")
}

func TestAnExemptSlotCountsAgainOnceItReports(t *testing.T) {
	g := newGuard(t)
	g.Report("a", 1, 200)
	g.Exempt("b", 1)
	expectState(t, g.State(), 200, "a")
	g.Report("b", 1, 100)
	expectState(t, g.State(), 100, "b")
}

func TestAPromotionIsDurableAndStopsOldFeedsAtTheFork(t *testing.T) {
	g := newGuard(t)
	reopened := func() *State {
		again, err := Open(g.WaitFor(), g.catalog)
		must(t, err)
		return again.State()
	}
	g.Report("a", 1, 200)
	must(t, g.Follow(promotedHistory, "b"))
	expectState(t, reopened(), 150, "a")

	g.Report("a", 2, 300)
	if old, current := g.State().Limit(firstHistory), g.State().Limit(promotedHistory); old != 150 || current != 300 {
		t.Errorf("the limits are %s on the old history and %s on the new one", old, current)
	}
	must(t, g.Store())
	expectState(t, reopened(), 300, "a")
}
