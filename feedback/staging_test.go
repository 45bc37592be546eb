package feedback

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestWhenAFeedTakesInOpenTransactions(t *testing.T) {
	for facts, want := range map[Staging]protocol.Streaming{
		{Major: 14}:               protocol.StreamingOff,
		{Major: 15}:               protocol.StreamingOn,
		{Major: 16}:               protocol.StreamingParallel,
		{Major: 18, Opaque: true}: protocol.StreamingOff,
		{Major: 18, Parked: true}: protocol.StreamingOff,
		{Major: 18, Failed: true}: protocol.StreamingOff,
	} {
		if got := facts.Streaming(); got != want {
			t.Errorf("%+v: got %d, want %d", facts, got, want)
		}
	}
}

func TestHowLongAFeedGoesOnWithWholeTransactions(t *testing.T) {
	spell, now := WholeSpell{}, time.Now()
	for _, step := range []struct{ streamed, catchUp, want time.Duration }{
		{0, time.Millisecond, time.Minute},
		{time.Minute, time.Millisecond, 2 * time.Minute},
		{0, 4 * time.Minute, 40 * time.Minute},
		{0, 0, time.Hour},
		{59 * time.Minute, 0, time.Hour},
		{time.Hour, 0, time.Minute},
	} {
		now = now.Add(spell.Length + step.streamed)
		spell = spell.Next(now, step.catchUp, time.Minute)
		if spell.Length != step.want {
			t.Fatalf("%+v: got %s", step, spell.Length)
		}
	}
}
