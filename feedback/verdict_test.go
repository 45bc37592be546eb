package feedback

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestOnlyAFinalCauseDeletesAVerdict(t *testing.T) {
	for code, want := range map[protocol.SQLState]bool{
		"28P01": true, "3D000": true,
		"28000": false, "42501": false, "53100": false, "53200": false, "57014": false, "XX000": false,
	} {
		if RefusalIsFinal(code) != want {
			t.Errorf("%s should give %t", code, want)
		}
	}
	now := time.Unix(1_700_000_000, 0)
	for since, want := range map[time.Time]bool{
		{}: false, now.Add(-time.Hour): false, now.Add(time.Hour): false, now.Add(-maxSuspension): true,
	} {
		if SuspensionIsFinal(since, now) != want {
			t.Errorf("a suspension since %s should give %t", since, want)
		}
	}
}
