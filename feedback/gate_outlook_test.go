package feedback

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestRestraintNamesWhatDecideMeetsFirst(t *testing.T) {
	item, delayed := Item{Position: 10, Received: epoch}, Policy{Delay: time.Hour}
	hold, reached := Hold{Position: 10, Doubtful: true}, Stop{Position: 10, Reached: true}
	for want, gate := range map[Action]Gate{
		Paused:  {Paused: true, Hold: hold, Stop: reached},
		Held:    {Hold: hold, Stop: reached},
		Stopped: {Stop: reached},
		Delayed: {Stop: Stop{Position: 20}},
		Send:    {OwnDelay: true},
	} {
		verdict, _ := gate.Decide(delayed, item, Skip{}, nil, epoch)
		if got := gate.Restraint(delayed); got != want || verdict.Action != want {
			t.Errorf("%+v: the restraint is %s and the verdict %s, want %s", gate, got, verdict.Action, want)
		}
		if got := gate.Keeps(delayed, item, Skip{}, epoch); got != (want != Send) {
			t.Errorf("%+v: Keeps is %t", gate, got)
		}
	}
}

func TestHoldForLooksPastWhatElseClosesTheGate(t *testing.T) {
	rule := Match{Op: protocol.OpDelete}
	policy, deletes := Policy{Delay: time.Hour, Hold: []Match{rule}}, Tally{{Op: protocol.OpDelete, Rows: 1}}
	byRule, stale := Hold{Position: 10, Rule: rule}, Skip{Rows: []uint64{1}, Numbering: 7}
	for name, c := range map[string]struct {
		gate     Gate
		doubtful bool
		skip     Skip
		left     Tally
		want     Hold
	}{
		"no rule matches":     {},
		"a rule matches":      {left: deletes, want: byRule},
		"behind a pause":      {gate: Gate{Paused: true}, left: deletes, want: byRule},
		"behind a stop point": {gate: Gate{Stop: Stop{Position: 5}}, left: deletes, want: byRule},
		"behind another hold": {gate: Gate{Hold: Hold{Position: 5}}},
		"held already":        {gate: Gate{Hold: byRule}, want: byRule},
		"approved":            {gate: Gate{Approved: 11}, doubtful: true, left: deletes},
		"stepped":             {gate: Gate{Stepped: 11}, left: deletes},
		"doubtful":            {doubtful: true, left: deletes, want: Hold{Position: 10, Doubtful: true}},
		"skipped":             {doubtful: true, skip: Skip{Whole: true}},
		"a stale skip":        {gate: Gate{Stepped: 11}, skip: stale, want: Hold{Position: 10}},
	} {
		item := Item{Position: 10, Received: epoch, Doubtful: c.doubtful}
		if got := c.gate.HoldFor(policy, item, c.skip, c.left); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func TestPointsAtAndUndecided(t *testing.T) {
	gate := Gate{Stop: Stop{Position: 30}, Hold: Hold{Position: 20}, Stepped: 11}
	for pos, want := range map[protocol.LSN]bool{10: false, 20: true, 30: true, 40: false} {
		if got := gate.PointsAt(Item{Position: pos}); got != want {
			t.Errorf("PointsAt(%d) is %t", pos, got)
		}
	}
	for _, c := range []struct{ passed, applied, want protocol.LSN }{{0, 5, 11}, {15, 5, 15}, {15, 18, 18}} {
		if got := gate.Undecided(Delivery{Passed: c.passed}, c.applied); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestGateReach(t *testing.T) {
	const reported = 15
	sound := Delivery{Passed: 25, Offered: 35}
	failing := Delivery{Passed: 25, Offered: 35, Resent: Resent{Position: 20, Times: suspectAfter}}
	for _, c := range []struct {
		delivery Delivery
		pos      protocol.LSN
		skipped  bool
		want     GateReach
	}{
		{sound, 10, false, GoneApplied},
		{sound, 10, true, GoneSkipped},
		{sound, 20, false, GoneInFlight},
		{sound, 20, true, GoneSkipped},
		{sound, 30, true, InReachIfResent},
		{sound, 40, true, InReach},
		{failing, 10, false, GoneApplied},
		{failing, 20, false, InReachIfResent},
		{failing, 20, true, InReachIfResent},
	} {
		if got := c.delivery.GateReach(Item{Position: c.pos}, Skip{Whole: c.skipped}, reported); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}
