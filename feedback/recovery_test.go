package feedback

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestWhatALostRelaysRemainsProve(t *testing.T) {
	promoted := protocol.History{{ID: 1}, {ID: 2, Begin: 700}}
	for name, c := range map[string]struct {
		entry   LedgerEntry
		arrange func(*Remains)
		// want has the seed, the position that is known, the floor and the fork, or a part of the cause of a hold.
		want string
	}{
		"a promise":                     {entry: LedgerEntry{From: 100, Feed: 2}, want: "2 500 500 0"},
		"a promise that the ledger led": {entry: LedgerEntry{From: 600, Feed: 2}, want: "2 600 600 0"},
		"a promise of a dropped feed":   {entry: LedgerEntry{From: 100, Feed: 9}, want: "1 100 300 0"},
		"a promise of another database": {entry: LedgerEntry{From: 100, Feed: 3}, want: "1 100 300 0"},
		"no promise, but a parked feed": {entry: LedgerEntry{From: 400}, want: "1 400 400 0"},
		"no promise":                    {entry: LedgerEntry{From: 100}, want: "1 100 300 0"},
		"two-phase from later on":       {entry: LedgerEntry{From: 400, TwoPhaseAt: 450}, want: "1 400 450 0"},
		"a broken slot":                 {entry: LedgerEntry{From: 600, Broken: true}, want: "before the relay was"},
		"another plugin":                {entry: LedgerEntry{Plugin: protocol.Wal2json}, want: "no usable slot"},
		"a named slot":                  {entry: LedgerEntry{Named: true}, want: "1 0 300 0"},
		"a named slot beside a two-phase feed": {
			entry: LedgerEntry{Named: true}, want: "may have been two-phase",
			arrange: func(r *Remains) { r.Feeds[4] = ServerSlot{Database: "shop", TwoPhase: true} },
		},
		"a promise of an invalidated slot": {
			entry: LedgerEntry{From: 100, Feed: 2}, want: "1 500 500 0",
			arrange: func(r *Remains) { r.Feeds[2] = ServerSlot{Database: "shop", Position: 500, Invalidated: true} },
		},
		"a promise from before a promotion": {
			entry: LedgerEntry{From: 100, Feed: 2}, want: "1 100 300 700", arrange: func(r *Remains) { r.History = promoted },
		},
		"a promise under the guard": {
			entry: LedgerEntry{From: 100, Feed: 2}, want: "2 500 500 700",
			arrange: func(r *Remains) { r.History, r.Guarded = promoted, true },
		},
		"a feed that had not followed a promotion": {
			entry: LedgerEntry{From: 800, Feed: 2, Timeline: 1}, want: "2 700 700 700",
			arrange: func(r *Remains) { r.History, r.Written = promoted, 2 },
		},
	} {
		remains := Remains{
			History: protocol.History{{ID: 1}}, End: 1000, Written: 1,
			Feeds: map[FeedID]ServerSlot{
				1: {Database: "shop", Plugin: "pgoutput", Position: 300},
				2: {Database: "shop", Plugin: "pgoutput", Position: 500},
				3: {Database: "other", Plugin: "pgoutput", Position: 900},
			},
		}
		if c.arrange != nil {
			c.arrange(&remains)
		}
		c.entry.Database = "shop"
		plan, fork := remains.Plan(c.entry)
		got := fmt.Sprintf("%d %d %d %d", plan.Seed, plan.Known, plan.Floor, fork.At)
		if plan.Held == "" && got != c.want || plan.Held != "" && !strings.Contains(plan.Held, c.want) {
			t.Errorf("%s: got %s %q, want %s", name, got, plan.Held, c.want)
		}
	}
}

func TestARecoveredSlotNeverStartsShort(t *testing.T) {
	proven, unproven := Recovery{Known: 500, Floor: 500, End: 1000}, Recovery{Known: 100, Floor: 500, End: 1000}
	for start, want := range map[protocol.LSN][2]bool{
		0: {true, false}, 100: {true, false}, 499: {true, false}, 500: {true, true}, 1001: {true, true}, 1008: {false, false},
	} {
		if got := [2]bool{proven.Refusal(start) == "", unproven.Refusal(start) == ""}; got != want {
			t.Errorf("from %d a proven and an unproven slot start: %v, want %v", start, got, want)
		}
	}
}

func TestTheLedgerIsNotWrittenForMereProgress(t *testing.T) {
	written := LedgerEntry{Name: "s", From: 100, Feed: 1}
	for next, want := range map[LedgerEntry]bool{
		{Name: "s", From: 100 + ledgerStride, Feed: 1}:            false,
		{Name: "s", From: 101 + ledgerStride, Feed: 1}:            true,
		{Name: "s", From: 99, Feed: 1}:                            true,
		{Name: "s", From: 200, Feed: 1, ID: 7}:                    true,
		{Name: "s", From: 100}:                                    true,
		{Name: "s", From: 100, Feed: 1, Gate: Gate{Paused: true}}: true,
	} {
		if got := next.Outdates(written); got != want {
			t.Errorf("%+v outdates it: %t", next, got)
		}
	}
}

func TestARecoveredSlotWithASchemaHoldIsPaused(t *testing.T) {
	for op, paused := range map[protocol.Op]bool{protocol.OpSchema: true, protocol.OpTruncate: false, "": false} {
		if cause := (LedgerEntry{}).PauseCause(Policy{Hold: []Match{{Op: op}}}); (cause != "") != paused {
			t.Errorf("with a hold for %q, the cause of a pause is %q", op, cause)
		}
	}
}

func TestWhoGetsAPromise(t *testing.T) {
	waits, runs := SlotPace{Wanted: 100, Margin: true}, SlotPace{Wanted: 100}
	for facts, want := range map[Promising]bool{
		{SlotPace: waits, Position: 100}:                             true,
		{SlotPace: waits, Position: 99, Promised: true}:              false,
		{SlotPace: waits, Position: 100, Behind: true}:               false,
		{SlotPace: runs, Position: 100}:                              false,
		{SlotPace: runs, Position: 100, Behind: true, Awaited: true}: true,
		{Position: 100}:                 false,
		{Position: 100, Promised: true}: true,
	} {
		if got := facts.Holds(); got != want {
			t.Errorf("%+v: %t", facts, got)
		}
	}
	now := time.Unix(1e9, 0)
	once := Lapses{}.With(now)
	twice := once.With(now)
	if once.Barred(now) || !twice.Barred(now) || twice.Barred(now.Add(time.Second)) ||
		twice.With(now.Add(time.Hour)).Count != 1 {
		t.Error("only repeated lapses may delay a promise, and only for a while")
	}
}
