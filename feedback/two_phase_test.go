package feedback

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestFormsOfPreparedTransactions(t *testing.T) {
	for _, c := range []struct {
		phase           Phase
		since, prepared protocol.LSN
		want            Form
	}{
		{"", 0, 0, AsSpooled},
		{"", 100, 0, AsSpooled},
		{Prepare, 100, 0, AsSpooled},
		{CommitPrepared, 100, 0, AsSpooled},
		{RollbackPrepared, 100, 0, AsSpooled},
		{PrepareAndCommit, 100, 99, AsSpooled},
		{PrepareAndCommit, 100, 100, CommitOnly},
		{PrepareAndCommit, TwoPhaseLongAgo, 99, CommitOnly},
		{Prepare, 0, 0, Nothing},
		{RollbackPrepared, 0, 0, Nothing},
		{CommitPrepared, 0, 0, Whole},
		{PrepareAndCommit, 0, 99, Whole},
	} {
		if got := c.phase.FormFor(c.since, c.prepared); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestASlotIsTwoPhaseOnlyOnTheLegsAfterItBecameSo(t *testing.T) {
	for _, c := range []struct{ until, since, want protocol.LSN }{
		{100, 100, 0}, {101, 100, 100}, {protocol.MaxLSN, 100, 100}, {100, 0, 0}, {protocol.MaxLSN, TwoPhaseAsked, 0},
	} {
		if got := (Leg{Until: c.until}).TwoPhaseOn(c.since); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestALegKeepsThePreparesOfItsCommits(t *testing.T) {
	route := Route{Legs: []Leg{{Feed: 1, Until: 200, From: 50}}, Feed: 2}
	for pos, want := range map[protocol.LSN]protocol.LSN{40: 40, 150: 50, 200: 0} {
		if got := route.Needs(1, pos); got != want {
			t.Errorf("at %s: got %s, want %s", pos, got, want)
		}
	}
}

func TestATwoPhaseSlotIsTakenOverOnlyIfItsPreparesAreKnown(t *testing.T) {
	for original, want := range map[TwoPhaseOriginal][2]protocol.LSN{
		{Confirmed: 100, Since: 100}:   {100, 0},
		{Confirmed: 100, Since: 101}:   {0, 101},
		{Confirmed: 100}:               {0, 0},
		{Confirmed: 100, Settled: 101}: {0, 101},
		{Confirmed: 100, Settled: 100}: {TwoPhaseLongAgo, 0},
	} {
		if since, until := original.TakeOver(); want != [2]protocol.LSN{since, until} {
			t.Errorf("%+v: got %s and %s, want %s", original, since, until, want)
		}
	}
}
