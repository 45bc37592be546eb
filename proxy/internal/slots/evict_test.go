package slots_test

import (
	"errors"
	"testing"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
)

func invalidated(r *st.Relay) (names []protocol.SlotName) {
	for _, info := range r.Slots.List() {
		if r.Stored(info.Name).Invalidated {
			names = append(names, info.Name)
		}
	}
	return names
}

// evicting gives all slots of a relay when_full = "evict", except the one named billing.
func evicting(t *testing.T, r *st.Relay) *st.Relay {
	r.Config.Spool.WhenFull = feedback.EvictWhenFull
	r.Config.Slots = []config.SlotRule{{Name: "billing", Quota: feedback.Quota{WhenFull: feedback.WaitWhenFull}}}
	st.Must(t, r.Slots.Apply(&r.Config))
	return r
}

func TestASlotThatWaitsIsNeverEvicted(t *testing.T) {
	for name, add := range map[string]func(*st.Relay) feedback.FeedID{
		"physical": func(r *st.Relay) feedback.FeedID {
			r.Add(st.Physical("billing", segment))
			r.Add(st.Physical("sandbox", 2*segment))
			return 0
		},
		"logical": func(r *st.Relay) feedback.FeedID {
			id := r.AddFeed("p", 100).ID
			r.Add(st.Logical("billing", 100, id))
			r.Add(st.Logical("sandbox", 200, id))
			return id
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := evicting(t, withWAL(t))
			id := add(r)

			st.Must(t, errors.Join(r.Claims.EvictBefore(3*segment), r.Claims.EvictFromFeed(id), r.Claims.EvictFromFeed(id),
				slots.NewBacklogs(r.Slots).Evict("billing")))

			st.Equal(t, "invalidated slots", invalidated(r), []protocol.SlotName{"sandbox"})
		})
	}
}

func TestEvictionFromTheWALTakesOnlyWhatIsBehind(t *testing.T) {
	r, limit := evicting(t, withWAL(t)), 3*segment
	r.Add(st.Physical("behind", segment))
	r.Add(st.Physical("caught_up", segment))
	r.Add(st.Physical("at_the_limit", limit))
	r.Add(st.Physical("moving", segment), feedback.SlotTakeOver)
	r.Add(st.Logical("subscriber", 100, r.AddFeed("p", 100).ID))
	behind, caughtUp, slotless := r.Stream("behind", limit), r.Stream("caught_up", segment), r.Stream("", segment)
	st.Must(t, caughtUp.Confirm(4*segment))

	st.Must(t, r.Claims.EvictBefore(limit))

	st.Equal(t, "invalidated slots", invalidated(r), []protocol.SlotName{"behind"})
	st.Equal(t, "ended streams", []int{len(behind.Ended), len(caughtUp.Ended), len(slotless.Ended)}, []int{1, 0, 1})
	st.Must(t, errors.Join(behind.Confirm(2*segment), slotless.Confirm(2*segment)))
	st.Equal(t, "oldest need, after late reports", r.Claims.Needs()[0].Oldest, limit)
	behind.Close()
	_, err := r.Slots.LeasePhysical(behind.Client, protocol.StartPhysical{Slot: "behind", Start: limit})
	st.Refused(t, "a new stream", err, protocol.ObjectNotInPrerequisiteState)
}

func TestEvictionFromAFeedTakesTheSlotThatIsFurthestBehind(t *testing.T) {
	r := evicting(t, st.Open(t))
	id := r.AddFeed("p", 100).ID
	r.Add(st.Logical("caught_up", 100, id))
	r.Add(st.Logical("laggard", 200, id))
	r.Add(st.Logical("next", 300, id))
	r.Add(st.Logical("elsewhere", 100, r.AddFeed("q", 100).ID))
	caughtUp, laggard := r.Stream("caught_up", 0), r.Stream("laggard", 0)
	st.Must(t, caughtUp.Confirm(400))

	st.Must(t, r.Claims.EvictFromFeed(id))

	st.Equal(t, "invalidated slots", invalidated(r), []protocol.SlotName{"laggard"})
	st.Equal(t, "ended streams", []int{len(caughtUp.Ended), len(laggard.Ended)}, []int{0, 1})
	st.Equal(t, "oldest need", r.Claims.Needs()[id].Oldest, 300)
	_, err := laggard.Source(200)
	st.Refused(t, "the stream's source", err, protocol.ObjectNotInPrerequisiteState)
}

func TestEvictionSendsASlotThatIsBeingTakenOverBackToItsOriginal(t *testing.T) {
	r := evicting(t, st.Open(t))
	id := r.AddFeed("p", 100).ID
	r.Add(st.Logical("s", 100, id), feedback.SlotTakeOver)

	st.Must(t, r.Claims.EvictFromFeed(id))

	st.Equal(t, "phase", r.Stored("s").Phase, feedback.SlotForwarded)
	st.Equal(t, "invalidated", r.Stored("s").Invalidated, false)
	st.Equal(t, "oldest need", r.Claims.Needs()[id].Oldest, 0)
}

func TestEvictionCostsASlotWithAnotherRouteOnlyOneRoute(t *testing.T) {
	const spare, present feedback.FeedID = 1, 2
	for name, c := range map[string]struct {
		evicted feedback.FeedID
		flushed protocol.LSN
		// remains is the feed that the slot is left with, or zero if it is invalidated.
		remains feedback.FeedID
	}{
		"from the spare feed":                      {evicted: spare, flushed: 200, remains: present},
		"from a feed that was only looked at":      {evicted: present, flushed: 100, remains: spare},
		"from a feed that it has confirmed within": {evicted: present, flushed: 200},
	} {
		t.Run(name, func(t *testing.T) {
			r := evicting(t, st.Open(t))
			r.AddFeed("p", 100)
			r.AddFeed("q", 100)
			record := st.Logical("s", c.flushed, present)
			record.Logical.Spares = feedback.Spares{{Route: feedback.Route{Feed: spare}, Left: 100, Until: 300}}
			r.Add(record)

			st.Must(t, r.Claims.EvictFromFeed(c.evicted))

			st.Equal(t, "invalidated", r.Stored("s").Invalidated, c.remains == 0)
			if c.remains != 0 {
				st.Equal(t, "feeds", r.Stored("s").Feeds(), []feedback.FeedID{c.remains})
			}
		})
	}
}
