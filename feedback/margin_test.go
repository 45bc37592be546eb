package feedback

import (
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/walrelay/walrelay/protocol"
)

func TestMarginLimit(t *testing.T) {
	const durable = 3 * MaxMarginWAL
	for name, c := range map[string]struct {
		margin Margin
		want   protocol.LSN
	}{
		"nobody counts":              {Margin{Expired: 5}, durable},
		"a consumer a little behind": {Margin{Wanted: durable - 10, Expired: durable - 20}, durable - 10},
		"a consumer that is ahead":   {Margin{Wanted: durable + 10}, durable},
		"the time has run out":       {Margin{Wanted: durable - 30, Expired: durable - 20}, durable - 20},
		"too much WAL":               {Margin{Wanted: 1}, durable - MaxMarginWAL},
		"a slot is being released":   {Margin{Wanted: 1, Pinned: 1, Acknowledged: 5, Expired: durable}, 5},
		"it cannot go back":          {Margin{Wanted: durable - 30, Acknowledged: durable - 5}, durable - 5},
	} {
		if got := c.margin.Limit(durable); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestMarginHoldsBackTheFlushButNotAShutdown(t *testing.T) {
	s := Summary{Margin: 10}
	if got, want := s.Status(AckSpool, 20, false), (protocol.StandbyStatus{Write: 20, Flush: 10, Apply: 20}); got != want {
		t.Errorf("a report is %+v, want %+v", got, want)
	}
	if got, want := s.Status(AckSpool, 20, true), (protocol.StandbyStatus{Write: 20, Apply: 20}); got != want {
		t.Errorf("an answer is %+v, want %+v", got, want)
	}
}

func TestProbation(t *testing.T) {
	for name, c := range map[string]struct {
		probation Probation
		flush     protocol.LSN
		want      bool
	}{
		"it started at the slot":           {Probation{Slot: 10, Start: 10}, 30, true},
		"it confirms where it started":     {Probation{Slot: 10, Start: 20}, 20, false},
		"it confirms a keepalive":          {Probation{Slot: 10, Start: 20, StreamingFor: time.Second}, 30, false},
		"it confirms less than that":       {Probation{Slot: 10, Start: 20}, 15, true},
		"it has not confirmed its first":   {Probation{Slot: 10, Start: 20, First: 30}, 30, false},
		"it confirms a later transaction":  {Probation{Slot: 10, Start: 20, First: 30}, 31, true},
		"it starts within a record":        {Probation{Slot: 10, Start: 21, First: 30}, 30, true},
		"it has had the time to flush all": {Probation{Slot: 10, Start: 20, StreamingFor: ProbationTime}, 20, true},
	} {
		if got := c.probation.Trusts(c.flush); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

// TestRestartIsNeverLaterThanTheUpstreamSlotsWas samples a slot that moves at random.
func TestRestartIsNeverLaterThanTheUpstreamSlotsWas(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			kept Restarts
			all  = []Restart{{Confirmed: 100, Restart: 90}}
		)
		kept = kept.With(all[0], 0)
		for _, step := range rapid.SliceOfN(rapid.Uint64Range(1, 20), 1, 3*maxSamples).Draw(t, "steps") {
			last := all[len(all)-1]
			next := Restart{Confirmed: last.Confirmed + protocol.LSN(step), Restart: last.Confirmed}
			all, kept = append(all, next), kept.With(next, 0)
		}
		if newest := all[len(all)-1]; len(kept) > maxSamples || kept.At(newest.Confirmed, 100) != newest.Restart {
			t.Fatalf("kept %v of %v", kept, all)
		}
		for _, sample := range all {
			if got := kept.At(sample.Confirmed, 100); got > sample.Restart || got < 90 {
				t.Fatalf("at %v: got %s", sample, got)
			}
		}
	})
}
