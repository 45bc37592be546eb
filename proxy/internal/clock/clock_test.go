package clock

import (
	"math/rand/v2"
	"testing"
	"time"
)

var noon = time.Date(2026, 1, 31, 12, 0, 0, 0, time.UTC)

func TestAForwardJumpAgesNoStamp(t *testing.T) {
	// Ten minutes after noon the wall clock is set a day forward.
	tomorrow := noon.Add(24 * time.Hour)
	e := eras{{origin: noon}}.jump(tomorrow, 10*time.Minute)
	for stamp, want := range map[time.Time]time.Duration{
		noon.Add(-time.Hour): -time.Hour, noon.Add(9 * time.Minute): 9 * time.Minute,
		tomorrow.Add(11 * time.Minute): 11 * time.Minute,
	} {
		if got := e.instant(stamp); got != want {
			t.Errorf("%s was made at %s, want %s", stamp, got, want)
		}
		if got := e.lowestSince(want); !got.Equal(stamp) {
			t.Errorf("at %s the clock read %s, want %s", want, got, stamp)
		}
	}
}

func TestNoSeriesOfJumpsMakesAStampOlder(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	e, stamps := eras{{origin: noon}}, map[time.Duration]time.Time{}
	for now := time.Minute; now < 4*maxEras*time.Minute; now += time.Minute {
		origin := e.present().origin
		stamps[now-2*time.Second] = origin.Add(now - 2*time.Second)
		// The jump is noticed only after a stamp of the new era has been made.
		origin = origin.Add(time.Duration(random.IntN(7200)-3600) * time.Second)
		stamps[now-time.Second] = origin.Add(now - time.Second)
		e = e.jump(origin, now)
		for made, stamp := range stamps {
			if e.instant(stamp) < made || stamp.Before(e.lowestSince(made)) {
				t.Fatalf("at %s, the stamp made at %s passes for an older one", now, made)
			}
		}
	}
	if len(e) != maxEras {
		t.Errorf("%d eras are remembered", len(e))
	}
}

func TestPastKeepsTheTimeOfDayAndAddsAMonotonicReading(t *testing.T) {
	stamp := time.Now().Add(-time.Hour).Round(0)
	if got := Past(stamp); !got.Equal(stamp) || !Steady(got) || Steady(stamp) {
		t.Errorf("%s became %s", stamp, got)
	}
}
