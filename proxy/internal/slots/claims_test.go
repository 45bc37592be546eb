package slots_test

import (
	"errors"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/spool/catalog"
)

// firmly returns the need of a slot that is never evicted.
func firmly(pos protocol.LSN) feedback.Need { return feedback.Need{Oldest: pos, Waiting: pos} }

func TestProgressFreesTheSpoolOnlyOnceItIsStored(t *testing.T) {
	r := withWAL(t)
	feed := r.AddFeed("p", 100)
	r.Add(st.Physical("standby", 2*segment))
	r.Add(st.Logical("subscriber", 100, feed.ID))
	standby, subscriber := r.Stream("standby", 2*segment), r.Stream("subscriber", 0)

	st.Must(t, errors.Join(standby.Confirm(3*segment), subscriber.Confirm(300)))

	st.Equal(t, "WAL that may be acknowledged", r.Claims.Summary().Flushed.Value, 3*segment)
	st.Equal(t, "changes that may be acknowledged", r.Claims.FeedSummary(feed.ID).Flushed.Value, 300)
	st.Equal(t, "needs", r.Claims.Needs(), slots.Needs{0: firmly(2 * segment), feed.ID: firmly(100)})
	st.Must(t, r.Slots.Store())
	st.Equal(t, "needs once stored", r.Claims.Needs(), slots.Needs{0: firmly(3 * segment), feed.ID: firmly(300)})
}

func TestASlotThatIsBeingStoredClaimsAlready(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("other", 4*segment))
	var needs slots.Needs

	duringStore(t, r, func(tx *slots.Tx) error {
		_, err := tx.Add(st.Physical("s", segment), feedback.SlotCreate)
		return err
	}, func() { needs = r.Claims.Needs() }, func() { r.Drop("s") })

	st.Equal(t, "oldest need", needs[0].Oldest, segment)
}

func TestAStreamNeedsWhatItHasYetToSend(t *testing.T) {
	r := withWAL(t)
	feed := r.AddFeed("p", 100)
	r.Add(st.Physical("standby", 4*segment))
	r.Add(st.Logical("subscriber", 100, feed.ID))
	standby, subscriber := r.Stream("standby", 2*segment), r.Stream("subscriber", 0)

	st.Must(t, errors.Join(subscriber.Report(protocol.StandbyStatus{Flush: 300}), r.Slots.Store()))

	st.Equal(t, "the subscriber's stored position", r.Stored("subscriber").Flushed, 300)
	st.Equal(t, "needs", r.Claims.Needs(), slots.Needs{0: firmly(2 * segment), feed.ID: firmly(100)})
	standby.Close()
	subscriber.Close()
	st.Equal(t, "needs without streams", r.Claims.Needs(), slots.Needs{0: firmly(4 * segment), feed.ID: firmly(300)})
}

func TestAStreamWithoutASlotClaimsUntilItEnds(t *testing.T) {
	r := withWAL(t)
	consumer := r.Stream("", 2*segment)
	st.Must(t, consumer.Confirm(3*segment))
	consumer.Sent(4 * segment)

	st.Equal(t, "need", r.Claims.Needs()[0], feedback.Need{Restorable: 3 * segment})
	consumer.Close()
	st.Equal(t, "need afterwards", r.Claims.Needs()[0], feedback.Need{})
}

func TestAParkedSlotNeedsOnlyWhatTheUpstreamLacks(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("s", 3*segment))
	backlogs := slots.NewBacklogs(r.Slots)
	_, err := backlogs.Repark(t.Context(), r.Slots.Record("s"), feedback.Parking{ID: 1, Until: 4 * segment})
	st.Must(t, err)
	r.Restart()
	kept := feedback.Spans{{From: 2 * segment, To: 4 * segment}}

	st.Equal(t, "need", r.Claims.Needs()[0], feedback.Need{Kept: kept})
	consumer := r.Stream("s", 3*segment)
	st.Equal(t, "need with a consumer", r.Claims.Needs()[0], feedback.Need{Kept: kept, Restorable: 3 * segment})
	consumer.Close()

	backlogs = slots.NewBacklogs(r.Slots)
	endTrim := r.Claims.BeginTrim(func(slots.Needs) map[feedback.FeedID]protocol.LSN {
		return map[feedback.FeedID]protocol.LSN{0: 5 * segment}
	})
	st.Must(t, backlogs.Unpark(t.Context(), "s"))
	st.Equal(t, "parked while its WAL is being trimmed", r.Stored("s").Parking.Set(), true)
	endTrim()
	st.Must(t, backlogs.Unpark(t.Context(), "s"))
	st.Equal(t, "need afterwards", r.Claims.Needs()[0], firmly(3*segment))
}

func TestEveryRouteOfASlotIsNeeded(t *testing.T) {
	r := st.Open(t)
	leg, last, spare := r.AddFeed("a", 100).ID, r.AddFeed("b", 300).ID, r.AddFeed("c", 100).ID
	record := st.Logical("s", 200, last, feedback.Leg{Feed: leg, Until: 300})
	record.Logical.Spares = feedback.Spares{{Route: feedback.Route{Feed: spare}, Left: 200, Until: 400}}
	r.Add(record)

	needs := r.Claims.Needs()
	st.Equal(t, "needs of the leg, the last feed and the spare one",
		[]protocol.LSN{needs[leg].Oldest, needs[last].Oldest, needs[spare].Oldest}, []protocol.LSN{200, 300, 200})
	st.Equal(t, "use of the leg", r.Claims.UseOf(leg),
		feedback.FeedUse{Legs: []protocol.SlotName{"s"}, LegsUntil: 300, Read: true})
	st.Equal(t, "slots that end in the spare feed", r.Claims.UseOf(spare).Slots, []protocol.SlotName{"s"})
}

func TestAReservationHoldsAFeedUntilItEnds(t *testing.T) {
	r := st.Open(t)
	id := r.AddFeed("p", 100).ID
	r.Add(st.Logical("s", 300, id))

	start, end := r.Claims.Reserve(id)

	st.Equal(t, "start", start, 100)
	r.Claims.BeginTrim(func(needs slots.Needs) map[feedback.FeedID]protocol.LSN {
		st.Equal(t, "what a trim must keep", needs[id].Oldest, 100)
		return nil
	})()
	end()
	st.Equal(t, "oldest need afterwards", r.Claims.Needs()[id].Oldest, 300)
}

func TestNoClaimIsAdmittedToWhatIsBeingTrimmed(t *testing.T) {
	r := withWAL(t)
	id := r.AddFeed("p", 100).ID
	admit := func(record catalog.Slot) error {
		return r.Slots.Update(t.Context(), commit.Local, func(tx *slots.Tx) error { return tx.CheckSpooled(record) })
	}
	endTrim := r.Claims.BeginTrim(func(slots.Needs) map[feedback.FeedID]protocol.LSN {
		return map[feedback.FeedID]protocol.LSN{0: 3 * segment, id: 300}
	})

	st.Refused(t, "a physical slot", admit(st.Physical("s", 3*segment-1)), protocol.InvalidParameterValue)
	st.Refused(t, "a logical slot", admit(st.Logical("s", 299, id)), protocol.InvalidParameterValue)
	st.Must(t, errors.Join(admit(st.Physical("s", 3*segment)), admit(st.Logical("s", 300, id))))
	reserved, _ := r.Claims.Reserve(id)
	st.Equal(t, "start of a reservation", reserved, 300)
	mirrorAt, err := r.Commands.PlaceMirror("second")
	st.Must(t, err)
	st.Equal(t, "start of a new mirror", mirrorAt, 3*segment)

	endTrim() // The trim has failed, so the logs still have everything.
	st.Must(t, errors.Join(admit(st.Physical("s", segment)), admit(st.Logical("s", 100, id))))
}

func TestAPausedSlotHoldsNeitherTheMarginNorCommits(t *testing.T) {
	r := st.Open(t)
	id := r.AddFeed("p", 100).ID
	for name, pos := range map[protocol.SlotName]protocol.LSN{"paused": 100, "live": 300} {
		record := st.Logical(name, pos, id)
		record.Replayed = pos
		r.Add(record)
	}
	st.Equal(t, "the margin before the pause", r.Claims.FeedSummary(id).Decodable.Value, 100)

	st.Must(t, pause(t, r, "paused"))

	summary := r.Claims.FeedSummary(id)
	st.Equal(t, "holders of the flush position, the apply position and the margin",
		[]string{summary.Flushed.Holder, summary.Replayed.Holder, summary.Decodable.Holder},
		[]string{"paused", "live", "live"})
}

func pause(t *testing.T, r *st.Relay, name protocol.SlotName) error {
	return r.Slots.Describe(name).Queue.Edit(t.Context(), audit.Relay, func(d *gates.Draft) error {
		d.Gate = d.Pause()
		return nil
	})
}

func TestATakeoverDoesNotCountOnWALThatIsBeingTrimmed(t *testing.T) {
	r := st.Open(t)
	r.WriteWAL(4, time.Now())
	endTrim := r.Claims.BeginTrim(func(slots.Needs) map[feedback.FeedID]protocol.LSN {
		return map[feedback.FeedID]protocol.LSN{0: 4 * st.Segment}
	})
	defer endTrim()
	at := 2 * st.Segment
	r.Add(st.Physical("s", at), feedback.SlotTakeOver)
	st.Must(t, r.Stream("s", at).Confirm(at))

	st.Equal(t, "the original may be dropped", slots.NewMoves(r.Slots).Of("s").Protected, false)
}
