package move

import (
	"testing"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

func TestATakeoverJoinsOnlyAFeedThatIsGoingToKeepItsPosition(t *testing.T) {
	r := st.Open(t)
	m, feed := newMover(t, r), r.AddFeed("p", 200)
	st.Must(t, r.Commands.NoteCreated("s", "postgres"))
	pause(t, r, "s")
	join := func(publication string, pos protocol.LSN) error {
		var pins feeds.Pins
		defer pins.Release()
		original := upstream.LogicalSlot{Confirmed: pos, Failover: true}
		return m.join(t.Context(), &pins, takeover{name: "s", key: st.Key(publication), original: original})
	}

	st.Is(t, "without a feed", join("q", 200), errStartsLater)
	st.Is(t, "before the feed's start", join("p", 199), errStartsLater)
	endTrim := r.Claims.BeginTrim(func(slots.Needs) map[feedback.FeedID]protocol.LSN {
		return map[feedback.FeedID]protocol.LSN{feed.ID: 300}
	})
	st.Is(t, "in what is being trimmed", join("p", 200), errStartsLater)
	endTrim()

	st.Must(t, join("p", 200))
	st.Equal(t, "stored move", r.Stored("s").Move(), feedback.Move{
		Name: "s", Phase: feedback.SlotTakingOver, Logical: true, Flushed: 200, Namesake: feedback.Namesake{Position: 200},
	})
	st.Equal(t, "it is for failover", r.Stored("s").Logical.Failover, true)
	st.Equal(t, "it is still paused", r.Slots.Describe("s").Queue.State().Paused, true)
}
