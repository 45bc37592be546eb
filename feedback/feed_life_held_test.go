package feedback

import (
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

// The log has gone on past the leg, but without the leg's key.
func TestAFeedKeepsItsUpstreamSlotForAHeldShare(t *testing.T) {
	life := FeedLife{
		Phase: FeedReceiving, Healthy: true, End: 300, Use: FeedUse{Legs: []protocol.SlotName{"s"}, LegsUntil: 200},
	}
	for held, want := range map[bool]FeedEvent{true: "", false: FeedStop} {
		life.Held = held
		if got := life.Next(); got != want {
			t.Errorf("held %t: got %q, want %q", held, got, want)
		}
	}
}
