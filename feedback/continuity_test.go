package feedback

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

func TestContinuityNamesTheFirstBreak(t *testing.T) {
	// The feed has [100, 200), on a timeline that began at 50.
	ours := protocol.History{{ID: 1}, {ID: 2, Begin: 50}}
	promotedAt := func(fork protocol.LSN) protocol.History {
		return protocol.History{ours[0], ours[1], {ID: 3, Begin: fork}}
	}
	type change = func(*Continuity, *FeedServer)
	for name, c := range map[string]struct {
		change change
		want   Break
	}{
		"the same primary": {func(*Continuity, *FeedServer) {}, NoBreak},
		"another cluster, without the slot": {
			func(_ *Continuity, s *FeedServer) { s.SystemID, s.HasSlot = 8, false }, BreakOtherSystem,
		},
		"a promotion past the end":   {func(_ *Continuity, s *FeedServer) { s.History = promotedAt(300) }, BreakNotFollowed},
		"a promotion at the start":   {func(_ *Continuity, s *FeedServer) { s.History = promotedAt(100) }, BreakNotFollowed},
		"a promotion before the log": {func(_ *Continuity, s *FeedServer) { s.History = promotedAt(99) }, BreakForked},
		"the old primary":            {func(c *Continuity, _ *FeedServer) { c.History = promotedAt(200) }, BreakForked},
		"a rival with the same timeline ID": {
			func(c *Continuity, s *FeedServer) { c.History, s.History = promotedAt(150), promotedAt(160) }, BreakForked,
		},
		"a rival that leaves where the log ends": {
			func(c *Continuity, s *FeedServer) { c.History, s.History = promotedAt(200), promotedAt(260) }, NoBreak,
		},
		"the server that diverged": {
			func(c *Continuity, _ *FeedServer) { c.Diverged = &Divergence{Overrun: 200} }, BreakDiverged,
		},
		"another server after a divergence": {
			func(c *Continuity, _ *FeedServer) { c.Diverged = &Divergence{Overrun: 250} }, NoBreak,
		},
		"a divergence that an overlap can show again": {
			func(c *Continuity, s *FeedServer) { c.Diverged, s.HasSlot, s.Confirmed = &Divergence{}, false, 0 }, BreakNoSlot,
		},
		"a restored primary":      {func(_ *Continuity, s *FeedServer) { s.Flushed = 199 }, BreakLostWAL},
		"a standby that lags":     {func(_ *Continuity, s *FeedServer) { s.Flushed, s.Primary = 199, false }, BreakBehind},
		"a standby that is level": {func(_ *Continuity, s *FeedServer) { s.Primary = false }, NoBreak},
		"a relay whose own upstream lags": {
			func(_ *Continuity, s *FeedServer) { s.Flushed, s.Primary, s.Relay = 199, false, true }, NoBreak,
		},
		"a slot that went back":    {func(_ *Continuity, s *FeedServer) { s.Confirmed = 10 }, NoBreak},
		"a slot that was advanced": {func(_ *Continuity, s *FeedServer) { s.Confirmed = 201 }, BreakGap},
		"a slot that the running stream has moved": {
			func(c *Continuity, s *FeedServer) { s.Confirmed, c.LatestEnd = 250, 250 }, NoBreak,
		},
	} {
		continuity := Continuity{
			SystemID: 7, History: ours, Start: 100, End: 200, LatestEnd: 200,
			Server: FeedServer{SystemID: 7, History: ours, Flushed: 200, Primary: true, HasSlot: true, Confirmed: 200},
		}
		c.change(&continuity, &continuity.Server)
		if got := continuity.Judge(); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
