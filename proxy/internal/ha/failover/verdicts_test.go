package failover

import (
	"strings"
	"testing"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// expectReason checks that a reason has the wanted words, or is empty if none are wanted.
func expectReason(t *testing.T, input any, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) || want == "" && got != "" {
		t.Errorf("%+v: got %q, want %q", input, got, want)
	}
}

func TestAStandbyIsToldTheFirstSettingThatItLacks(t *testing.T) {
	for want, server := range map[string]upstream.Server{
		"PostgreSQL 15":        {Major: 15},
		"wal_level":            {Major: 16},
		"hot_standby_feedback": {Major: 16, Logical: true},
		"primary_slot_name":    {Major: 16, Logical: true, Feedback: true},
		"":                     {Major: 16, Logical: true, Feedback: true, OwnSlot: "s"},
	} {
		expectReason(t, server, unmet(server), want)
	}
}

func TestOnlyAPersistentValidCopySurvivesAPromotion(t *testing.T) {
	for kept, want := range map[feedback.ServerSlot]string{
		{}:          "missing",
		{Name: "s"}: "missing",
		{Name: "s", Position: 1, Temporary: true}:   "not persistent",
		{Name: "s", Position: 1, Invalidated: true}: "invalidated",
		{Name: "s", Position: 1}:                    "",
	} {
		expectReason(t, kept, unusable(kept), want)
	}
}

func TestTheGuardSaysWhyASlotDoesNotMove(t *testing.T) {
	for _, c := range []struct {
		slot            feedback.ServerSlot
		here, ofPrimary bool
		want            string
	}{
		{want: "neither the relay nor the upstream"},
		{here: true, want: "no standby streams"},
		{slot: feedback.ServerSlot{Name: "s"}, want: "no standby streams"},
		{slot: feedback.ServerSlot{Name: "s"}, ofPrimary: true, want: "primary_slot_name"},
		{slot: feedback.ServerSlot{Name: "s", Database: "d", Active: true}, want: "logical or invalidated"},
		{slot: feedback.ServerSlot{Name: "s", Invalidated: true}, want: "logical or invalidated"},
		{slot: feedback.ServerSlot{Name: "s", Invalidated: true}, here: true, want: "no standby streams"},
		{slot: feedback.ServerSlot{Name: "s", Active: true}},
	} {
		expectReason(t, c, stalled("s", c.slot, c.here, c.ofPrimary), c.want)
	}
}

func TestAnotherToolsCopyIsReadyUnlessItWouldSkipChanges(t *testing.T) {
	source := feedback.ServerSlot{Name: "s", Position: 100}
	for kept, want := range map[feedback.ServerSlot]feedback.SyncState{
		{Name: "s", Position: 100}:                    feedback.SyncReady,
		{Name: "s", Position: 101}:                    feedback.SyncBlocked,
		{Name: "s", Position: 100, Invalidated: true}: feedback.SyncBlocked,
		{}: feedback.SyncBlocked,
	} {
		if plan := carriedOver(source, kept, false); plan.State != want || plan.Step != feedback.Rest {
			t.Errorf("%+v: got %+v", kept, plan)
		}
	}
	if plan := carriedOver(feedback.ServerSlot{}, source, true); plan.Step != feedback.Forget {
		t.Errorf("without a source: got %+v", plan)
	}
}
