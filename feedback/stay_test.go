package feedback

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestOnlyASlotThatNobodyHasUsedSinceItsTunnelIsTakenOverUnasked(t *testing.T) {
	for what, c := range map[string]struct {
		tunnelled bool
		left      protocol.LSN
		seen      Sighting
		want      StayStep
	}{
		"streaming through the relay":     {true, 0, Sighting{Active: true, Position: 200}, StayReconnect},
		"idle where it was left":          {false, 100, Sighting{Position: 100}, StayTakeOver},
		"moved back by a crash":           {false, 100, Sighting{Position: 90}, StayTakeOver},
		"moved on":                        {false, 100, Sighting{Position: 101}, StayGiveUp},
		"streaming directly":              {false, 100, Sighting{Active: true, Position: 100}, StayGiveUp},
		"its tunnel's end was never seen": {false, 0, Sighting{Position: 100}, StayWait},
	} {
		if got := AfterStay(c.tunnelled, c.left, c.seen); got != c.want {
			t.Errorf("%s: got %s, want %s", what, got, c.want)
		}
	}
}

func TestASlotsOwnPropertyOutranksAnObstacle(t *testing.T) {
	noLogin := Stay{Reason: StayNoLogin, Detail: "refused"}
	for _, c := range []struct {
		stay Stay
		slot ServerSlot
		want Stay
	}{
		{noLogin, ServerSlot{}, noLogin},
		{noLogin, ServerSlot{Plugin: "pgoutput"}, noLogin},
		{noLogin, ServerSlot{Plugin: "pglogical"}, Stay{Reason: StayOtherPlugin, Detail: "pglogical"}},
		{noLogin, ServerSlot{Plugin: "wal2json", TwoPhase: true}, Stay{Reason: StayTwoPhase}},
		{noLogin, ServerSlot{Plugin: "pglogical", Temporary: true}, Stay{Reason: StayTemporary}},
		{Stay{Reason: StayTableCopy}, ServerSlot{Temporary: true}, Stay{Reason: StayTableCopy}},
	} {
		if got := c.stay.Given(c.slot); got != c.want {
			t.Errorf("%+v given %+v: got %+v, want %+v", c.stay, c.slot, got, c.want)
		}
	}
}

func TestOnlyAReasonThatCanBeGoneIsRetried(t *testing.T) {
	inexact := Stay{Reason: StayInexact, Until: 100}
	for what, c := range map[string]struct {
		stay Stay
		slot ServerSlot
		want bool
	}{
		"no login, so no row":      {Stay{Reason: StayNoLogin}, ServerSlot{}, true},
		"no login, another plugin": {Stay{Reason: StayNoLogin}, ServerSlot{Plugin: "pglogical"}, false},
		"a gate upstream":          {Stay{Reason: StayUnusable}, ServerSlot{Plugin: "pgoutput"}, true},
		"invalidated":              {Stay{Reason: StayUnusable}, ServerSlot{Invalidated: true}, false},
		"within the old backlog":   {inexact, ServerSlot{Position: 99}, false},
		"past the old backlog":     {inexact, ServerSlot{Position: 100}, true},
		"gone to the upstream":     {Stay{Reason: StayDirect}, ServerSlot{}, false},
	} {
		if got := c.stay.WorthRetrying(c.slot); got != c.want {
			t.Errorf("%s: got %t", what, got)
		}
	}
}
