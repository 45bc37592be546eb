package audit

import (
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/walrelay/walrelay/spool/catalog"
)

func TestAnEntrySaysWhoDidWhatAndWhen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got := Actor{Who: "ann", Reason: "100% wrong"}.Entry("s", Skip, "%s and %s", Item(7, 1<<32|0xA), Item(0, 0xB))
		want := catalog.AuditEntry{
			Time: time.Now(), Who: "ann", Reason: "100% wrong", Slot: "s", Action: "skip",
			What: "transaction 7 at 1/A and the message at 0/B",
		}
		if !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v", got)
		}
	})
}

func TestOnlyAHoldIsLoggedAsAWarning(t *testing.T) {
	core, logged := observer.New(zap.InfoLevel)
	Log(zap.New(core), Relay.Entry("a", Hold, "too large"), Actor{Who: "ann", Reason: "why"}.Entry("b", Drop, "gone"))
	lines := logged.All()
	if len(lines) != 2 || lines[0].Level != zap.WarnLevel || lines[1].Level != zap.InfoLevel {
		t.Fatalf("got %+v", lines)
	}
	for i, want := range []map[string]any{
		{"slot": "a", "action": "hold", "who": "walrelay", "what": "too large"},
		{"slot": "b", "action": "drop", "who": "ann", "what": "gone", "reason": "why"},
	} {
		if got := lines[i].ContextMap(); !reflect.DeepEqual(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}
