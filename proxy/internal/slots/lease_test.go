package slots_test

import (
	"errors"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/spool/catalog"
)

func TestASlotHasOneStreamAtATime(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("s", 2*segment))
	first := r.Stream("s", 2*segment)

	_, err := r.Slots.LeasePhysical(st.NewConsumer().Client, protocol.StartPhysical{Slot: "s", Start: segment})

	st.Refused(t, "a second stream", err, protocol.ObjectInUse)
	st.Equal(t, "streams", len(r.Slots.Streams()), 1)
	first.Close()
	second := r.Stream("s", 2*segment)
	st.Equal(t, "the second consumer has the slot", r.Slots.Describe("s").User == second.Client, true)
}

func TestALeaseNeedsASlotOfItsKind(t *testing.T) {
	r, client := withWAL(t), st.NewConsumer().Client
	r.Add(st.Physical("physical", segment))
	r.Add(st.Logical("logical", 100, r.AddFeed("p", 100).ID))
	physical := func(name protocol.SlotName) error {
		_, err := r.Slots.LeasePhysical(client, protocol.StartPhysical{Slot: name, Start: segment})
		return err
	}
	logical := func(name protocol.SlotName, database string) error {
		_, err := r.Slots.LeaseLogical(t.Context(), client, name, catalog.FeedKey{Database: database})
		return err
	}

	st.Refused(t, "WAL from no slot", physical("missing"), protocol.UndefinedObject)
	st.Refused(t, "WAL from a logical slot", physical("logical"), protocol.ObjectNotInPrerequisiteState)
	st.Is(t, "changes from no slot", logical("missing", "postgres"), slots.ErrNotHere)
	st.Refused(t, "changes from a physical slot", logical("physical", "postgres"), protocol.ObjectNotInPrerequisiteState)
	st.Refused(t, "changes from another database", logical("logical", "other"), protocol.ObjectNotInPrerequisiteState)
	st.Equal(t, "streams", len(r.Slots.Streams()), 0)
}

func TestAPositionOfTheOldTimelineIsNoVote(t *testing.T) {
	r := withWAL(t)
	record := st.Logical("s", 100, r.AddFeed("p", 100).ID)
	record.Logical.Fork = feedback.Fork{Cut: feedback.Cut{At: 200, End: 1000}, Cleared: true, Stale: 900}
	r.Add(record)
	consumer := r.Stream("s", 900)
	consumer.Sent(300)

	st.Must(t, consumer.Report(protocol.StandbyStatus{Write: 900, Flush: 250, Apply: 900}))

	st.Equal(t, "the vote", consumer.Ballot(st.History).Status, protocol.StandbyStatus{Flush: 250})
}

func TestOnlyAClaimToMoreIsStoredAtOnce(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("s", 3*segment))
	consumer, horizon := r.Stream("s", 3*segment), protocol.Horizon{Xmin: 700}

	st.Must(t, consumer.Confirm(4*segment))
	st.Equal(t, "stored after progress", r.Stored("s").Flushed, 3*segment)
	st.Must(t, consumer.Confirm(2*segment))
	st.Equal(t, "stored after a step back", r.Stored("s").Flushed, 2*segment)
	st.Must(t, consumer.ReportHorizon(horizon))
	st.Equal(t, "stored after a first xmin", r.Stored("s").Horizon, horizon)
	st.Must(t, consumer.ReportHorizon(protocol.Horizon{Xmin: 800}))
	st.Equal(t, "stored after a later xmin", r.Stored("s").Horizon, horizon)
}

func TestALogicalSlotNeverMovesBackAndIsStoredWhenItsStreamEnds(t *testing.T) {
	r := st.Open(t)
	r.Add(st.Logical("s", 100, r.AddFeed("p", 100).ID))
	consumer := r.Stream("s", 0)

	st.Must(t, errors.Join(consumer.Confirm(300), consumer.Confirm(200)))
	consumer.Close()

	r.Restart()
	st.Equal(t, "position", r.Slots.Record("s").Flushed, 300)
}

func TestAStreamWaitsUntilTheMirrorHasItsSlotsLastChange(t *testing.T) {
	r := st.Open(t)
	r.Add(st.Logical("s", 100, r.AddFeed("p", 100).ID))
	next := r.AddFeed("q", 100)
	r.Mirror.Answer = func() error { // The mirror leaves just after the change has been admitted.
		r.Mirror.Leave()
		return nil
	}
	lease := func() error {
		l, err := r.Slots.LeaseLogical(t.Context(), st.NewConsumer().Client, "s", next.Key())
		if err == nil {
			l.Close()
		}
		return err
	}

	st.Is(t, "the change of key", r.Slots.Update(t.Context(), commit.Confirmed, func(tx *slots.Tx) error {
		tx.Slot("s").Reroute(func(s *catalog.Subscription) { s.Feed = next.ID })
		return nil
	}), st.ErrNoMirror)

	st.Is(t, "a stream without the mirror", lease(), st.ErrNoMirror)
	r.Mirror.Answer = nil
	st.Is(t, "a stream once the mirror is back", lease(), nil)
	r.Mirror.Leave()
	st.Is(t, "a later stream without the mirror", lease(), nil)
}

func TestAStreamIsToldToLookAtItsSourceAgain(t *testing.T) {
	r := st.Open(t)
	feed, other := r.AddFeed("p", 100), r.AddFeed("p", 100)
	r.Add(st.Logical("s", 100, feed.ID))
	consumer := r.Stream("s", 0)
	fail := func(s *feeds.Status) { s.Failure = protocol.Errorf(protocol.InternalError, "failed") }

	other.Update(fail)
	st.Equal(t, "after another feed's failure", notify.Fired(consumer.Rerouted()), false)
	feed.Update(fail)
	st.Equal(t, "after its feed's failure", notify.Fired(consumer.Rerouted()), true)
	r.Update(func(tx *slots.Tx) error {
		tx.Slot("s").Reroute(func(s *catalog.Subscription) { s.Feed = other.ID })
		return nil
	})
	st.Equal(t, "after a change of route", notify.Fired(consumer.Rerouted()), true)
}

func TestEndStreamWaitsForTheLease(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("s", segment))
	consumer := r.Stream("s", segment)
	st.Is(t, "while the stream lasts", r.Slots.EndStream(st.Impatient(), "s", slots.ErrForked), st.ErrWouldWait)
	st.Is(t, "cause", <-consumer.Ended, slots.ErrForked)

	go func() {
		st.Is(t, "cause of the second end", <-consumer.Ended, slots.ErrReleased)
		consumer.Close()
	}()

	st.Must(t, r.Slots.EndStream(t.Context(), "s", slots.ErrReleased))
	st.Equal(t, "user", r.Slots.Describe("s").User, nil)
}

func TestAHandOverEndsALogicalStreamAndLetsAPhysicalOneGoOn(t *testing.T) {
	r := withWAL(t)
	r.Add(st.Physical("standby", 2*segment), feedback.SlotCreate, feedback.SlotRelease)
	r.Add(st.Logical("subscriber", 100, r.AddFeed("p", 100).ID), feedback.SlotCreate, feedback.SlotRelease)
	standby, subscriber := r.Stream("standby", 3*segment), r.Stream("subscriber", 0)

	r.Update(func(tx *slots.Tx) error {
		return errors.Join(
			tx.Slot("standby").HandOver(feedback.Namesake{}), tx.Slot("subscriber").HandOver(feedback.Namesake{}))
	})

	st.Equal(t, "streams that were ended", []int{len(standby.Ended), len(subscriber.Ended)}, []int{0, 1})
	st.Equal(t, "what the physical stream needs", r.Claims.Needs()[0].Restorable, 2*segment)
	st.Must(t, errors.Join(standby.Confirm(4*segment), subscriber.Confirm(300)))
	st.Equal(t, "what it needs after a report", r.Claims.Needs()[0].Restorable, 4*segment)
	st.Equal(t, "positions of the tombstones", r.Slots.Record("standby").Flushed+r.Slots.Record("subscriber").Flushed, 0)
}

func TestOnlyADisconnectedSlotLosesItsXmin(t *testing.T) {
	r := withWAL(t)
	r.Config.Feedback.XminTimeout = time.Hour
	r.Restart()
	horizon := protocol.Horizon{Xmin: 700, CatalogXmin: 600}
	for _, name := range []protocol.SlotName{"gone", "streaming"} {
		r.Add(catalog.Slot{Name: name, Flushed: segment, Horizon: horizon})
	}
	r.Stream("streaming", segment)
	expireAfter := func(d time.Duration) []protocol.Horizon {
		r.Pass(d)
		st.Must(t, r.Slots.Expire())
		return []protocol.Horizon{r.Stored("gone").Horizon, r.Stored("streaming").Horizon}
	}

	st.Equal(t, "before the timeout", expireAfter(30*time.Minute), []protocol.Horizon{horizon, horizon})
	st.Equal(t, "after the timeout", expireAfter(time.Hour), []protocol.Horizon{{CatalogXmin: 600}, horizon})
	r.Close()
	r.Pass(24 * time.Hour)
	r.Restart()
	st.Equal(t, "after the relay's own downtime", expireAfter(0)[1], horizon)
}

func TestCutBackMovesPhysicalClaimsToTheFork(t *testing.T) {
	r, fork := withWAL(t), 3*segment
	r.Add(st.Physical("behind", 2*segment))
	r.Add(st.Physical("ahead", 4*segment))
	r.Add(st.Physical("dropped", 4*segment))
	r.Add(st.Logical("subscriber", 4*segment, r.AddFeed("p", 100).ID))
	r.Drop("dropped")

	st.Must(t, slots.NewForks(r.Slots, nil).CutBack(fork))

	st.Equal(t, "positions", []protocol.LSN{
		r.Stored("behind").Flushed, r.Stored("ahead").Flushed, r.Slots.Dropped()[0].Flushed, r.Stored("subscriber").Flushed,
	}, []protocol.LSN{2 * segment, fork, fork, 4 * segment})
	st.Equal(t, "forks that were passed",
		[]protocol.LSN{r.Stored("behind").PastFork, r.Stored("ahead").PastFork}, []protocol.LSN{0, fork})
}
