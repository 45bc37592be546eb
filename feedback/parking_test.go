package feedback

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestWhatAParkedSlotsUpstreamSlotNeeds(t *testing.T) {
	at := func(pos protocol.LSN) Sighting { return Sighting{Exists: true, Usable: true, Position: pos} }
	for name, c := range map[string]struct {
		look ParkingLook
		want ParkingAction
	}{
		"in place":               {ParkingLook{Sighting: at(500)}, ParkingRest},
		"with a consumer":        {ParkingLook{Sighting: at(500), Streaming: true}, ParkingMove},
		"behind its consumer":    {ParkingLook{Sighting: at(400)}, ParkingMove},
		"past a fork":            {ParkingLook{Sighting: at(600)}, ParkingMove},
		"at an unknown position": {ParkingLook{Sighting: Sighting{Exists: true, Usable: true, Inexact: true}}, ParkingMove},
		"invalidated":            {ParkingLook{Sighting: Sighting{Exists: true}}, ParkingLost},
		"dropped":                {ParkingLook{SameServer: true}, ParkingDropped},
		"absent elsewhere":       {ParkingLook{}, ParkingRecreate},
	} {
		if got := (Parking{ID: 1, Until: 500}).Next(c.look); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestWALEndsNeverDateAnItemEarlyAndOnlyALittleLate(t *testing.T) {
	const looks = 20_000
	began := time.Unix(1_800_000_000, 0)
	at := func(pos protocol.LSN) time.Time { return began.Add(time.Duration(pos) * time.Second) }
	var ends WALEnds
	for pos := protocol.LSN(5); pos <= 5*looks; pos += 5 {
		ends = ends.With(WALEnd{Position: pos, At: at(pos)}, 0)
	}
	if len(ends) > maxWALEnds {
		t.Fatalf("%d ends are kept", len(ends))
	}
	for pos := range protocol.LSN(5 * looks) {
		if late := ends.Passed(pos).Sub(at(pos)); late <= 0 || late > 5*looks*time.Second/100 {
			t.Fatalf("the item at %d is dated %s late", pos, late)
		}
	}
	if !ends.Passed(5*looks).IsZero() || !ends.Before(900).Passed(900).IsZero() {
		t.Error("an item is dated that the upstream was not seen to have")
	}
	if rest := ends.With(WALEnd{}, 5*looks-1); len(rest) != 1 {
		t.Errorf("the feed has passed all but the last, and %d are kept", len(rest))
	}
}

func TestAWALLogStaysWholeWhileThatCostsNothing(t *testing.T) {
	kept := Spans{{From: 176, To: 400}}
	for name, c := range map[string]struct {
		log  walRetention
		want protocol.LSN
	}{
		"what is kept expires":        {walRetention{Expired: 400}, 176},
		"what follows expires too":    {walRetention{Expired: 416}, 416},
		"a tenth of the rest must go": {walRetention{Size: 576, MaxSize: 518}, 448},
	} {
		c.log.SegmentSize, c.log.Start, c.log.End, c.log.Kept = tinySegment, logStart, 960, kept
		if got := c.log.Plan(); got != (walTrim{Start: c.want}) {
			t.Errorf("%s: got %+v, want a start at %d", name, got, c.want)
		}
	}
}
