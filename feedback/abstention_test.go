package feedback

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestWhichOfTheRelaysStreamsAbstain(t *testing.T) {
	for _, c := range []struct {
		standbys, slots string
		wal, feed       bool
	}{
		{"", "", false, false},
		{"*", "", true, true},
		{"*", "walrelay", true, true},
		{"a", "", true, true},
		{"a", "walrelay", false, true},
		{"a, Walrelay", "", false, false},
		{"ANY 2 (a, walrelay)", "", false, true},
		{"walrelay, *", "", false, true},
		{"walrelay_f1", "", true, false},
	} {
		s := synchrony(c.standbys, c.slots)
		if wal, feed := s.Abstains("walrelay", "walrelay"), s.Abstains("walrelay_f1", "walrelay"); wal != c.wal ||
			feed != c.feed {
			t.Errorf("%+v: got %t and %t", c, wal, feed)
		}
	}
}

func TestWhenAnAbstainingStreamsSlotIsMoved(t *testing.T) {
	lagging := func(by protocol.LSN) Withheld { return Withheld{Wanted: 10 + by, Moved: 10} }
	backwards := Withheld{Wanted: 1, Moved: 10}
	for what, holds := range map[string]bool{
		"a physical slot, far behind": lagging(maxWithheldWAL).Due(false),
		"not sooner":                  !lagging(maxWithheldWAL - 1).Due(false),
		"unless it is awaited":        lagging(1).Due(true) && !lagging(0).Due(true),
		"never backwards":             !backwards.Due(true) && !backwards.Stuck(time.Hour, 0),
		"a feed's, stuck far behind":  lagging(stuckWAL).Stuck(stuckAfter, 0),
		"not for less WAL":            !lagging(stuckWAL-1).Stuck(time.Hour, 0),
		"not while it moves":          !lagging(stuckWAL).Stuck(stuckAfter-1, 0),
		"not soon after a long pause": !lagging(stuckWAL).Stuck(time.Minute, 2*time.Second),
	} {
		if !holds {
			t.Error(what)
		}
	}
}

func TestCommitsAreSettledOnceTheTransactionsOfALookHaveEnded(t *testing.T) {
	var settled Settled
	for _, look := range []struct {
		Activity
		want protocol.LSN
	}{
		{Activity{End: 10, Running: []protocol.XID{2, 1}}, 0},
		{Activity{End: 20, Running: []protocol.XID{3, 1}}, 0},
		{Activity{End: 30, Running: []protocol.XID{3}}, 10},
		{Activity{End: 40, Running: []protocol.XID{3}}, 10},
		{Activity{End: 50, Running: []protocol.XID{4}}, 30},
		{Activity{End: 60}, 60},
		{Activity{End: 70, Running: []protocol.XID{5}}, 60},
	} {
		settled = settled.See(look.Activity)
		if settled.Position != look.want {
			t.Errorf("after %+v: got %s", look, settled.Position)
		}
	}
}
