package feedback

import (
	"fmt"
	"strings"
	"testing"
)

func TestAnAdoptionLeavesNothingOutOnAGuess(t *testing.T) {
	last := []string{"p"}
	two := []string{"p", "q"}
	for what, c := range map[string]struct {
		Adopting
		want string
	}{
		"named":                   {Adopting{Named: []string{"q", "p", "q"}}, "[p q] false true false"},
		"the only one":            {Adopting{Existing: []string{"p"}}, "[p] false true false"},
		"one of several":          {Adopting{Existing: two}, "cannot tell"},
		"none":                    {Adopting{}, "has no publication"},
		"several, after a tunnel": {Adopting{Existing: two, Last: last}, "cannot tell"},
		"more than last time":     {Adopting{Named: two, Existing: two, Last: last}, "[p q] false true false"},
		"less than last time":     {Adopting{Named: two[1:], Existing: two, Last: last}, `last asked for`},
		"the last is gone":        {Adopting{Existing: []string{"q"}, Last: last}, "[q] false true false"},
	} {
		selection, err := c.Selection()
		got := fmt.Sprint(selection.Publications, selection.Binary, selection.Messages, selection.NoOrigin)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", what, got, c.want)
		}
	}
}

func TestOnlyAnIdleSlotThatTheRelayCanServeIsAdopted(t *testing.T) {
	for slot, want := range map[ServerSlot]string{
		{}: "", {Plugin: "pgoutput"}: "", {Plugin: "wal2json"}: "", {Plugin: "pglogical"}: "pglogical",
		{Active: true}:      "active",
		{Invalidated: true}: "invalidated", {Temporary: true}: "temporary", {Synced: true}: "synchronized",
		{Plugin: "wal2json", TwoPhase: true}: "two-phase",
	} {
		if got := WhyNotAdopt(slot); !strings.Contains(got, want) || want == "" && got != "" {
			t.Errorf("%+v: got %q, want %q", slot, got, want)
		}
	}
}
