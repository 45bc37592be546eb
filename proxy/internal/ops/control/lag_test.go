package control

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

func TestWALThatAFeedLacksIsLagOnceTheDelayHasPassed(t *testing.T) {
	for what, c := range map[string]struct {
		starved, delay time.Duration
		want           admin.Progress
	}{
		"streaming":          {0, 0, admin.Progress{LagBytes: 100}},
		"starved":            {time.Minute, 0, admin.Progress{LagBytes: 100, Lag: admin.Duration(time.Minute)}},
		"within the delay":   {time.Minute, time.Hour, admin.Progress{DelayedBytes: 100}},
		"beyond the delay":   {3 * time.Hour, time.Hour, admin.Progress{LagBytes: 100, Lag: admin.Duration(2 * time.Hour)}},
		"streaming, delayed": {0, time.Hour, admin.Progress{DelayedBytes: 100}},
	} {
		if got := withUnspooled(admin.Progress{}, 100, c.starved, c.delay); got != c.want {
			t.Errorf("%s: got %+v, want %+v", what, got, c.want)
		}
	}
}
