package place

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster/clustertest"
	"github.com/walrelay/walrelay/spool/catalog"
)

const segment = st.Segment

var operator = audit.Actor{Who: "operator"}

// fixture is a relay in an outage. Its WAL has the segments from 1 up to 4, received three, two and one hours
// before now. Its feed of the publication p has five transactions.
type fixture struct {
	*st.Relay
	placer *Placer
	feed   *feeds.Feed
	now    time.Time
}

func newFixture(t *testing.T) fixture {
	r, now := st.Open(t), time.Now()
	for hours := 3; hours > 0; hours-- {
		r.WriteWAL(1, now.Add(-time.Duration(hours)*time.Hour))
	}
	feed := r.AddFeed("p", queuetest.Start)
	r.Commit(feed, 1, 5, queuetest.Committed(1))
	return fixture{Relay: r, feed: feed, now: now, placer: &Placer{
		Physical: true, Dialer: clustertest.Dialer(t, "walrelay"), WAL: r.Spool.WAL(), Slots: r.Slots,
		Commands: r.Commands, Feeds: r.Feeds,
	}}
}

func onFeed(at admin.Point) admin.NewSlot {
	return admin.NewSlot{Database: "postgres", Publications: []string{"p", "p"}, At: at}
}

func TestCreateAtResolvesItsPoint(t *testing.T) {
	f := newFixture(t)
	for name, c := range map[protocol.SlotName]struct {
		wanted admin.NewSlot
		want   protocol.LSN
	}{
		"wal_end":    {admin.NewSlot{}, 4 * segment},
		"wal_lsn":    {admin.NewSlot{At: admin.Point{LSN: segment + 8}}, segment + 8},
		"wal_time":   {admin.NewSlot{At: admin.Point{Time: f.now.Add(-90 * time.Minute)}}, 2 * segment},
		"feed_end":   {onFeed(admin.Point{}), queuetest.End(5)},
		"feed_named": {admin.NewSlot{Feed: f.feed.Slot, At: admin.Point{LSN: 250}}, 250},
		"feed_time":  {onFeed(admin.Point{Time: queuetest.Committed(3)}), queuetest.Position(3)},
		"feed_quiet": {onFeed(admin.Point{Time: f.now}), queuetest.End(5)},
	} {
		st.Is(t, string(name), f.placer.CreateAt(t.Context(), operator, name, c.wanted), nil)
		st.Equal(t, string(name), f.Stored(name).Flushed, c.want)
	}
}

func TestCreateAtRefuses(t *testing.T) {
	f := newFixture(t)
	stopped := f.AddFeed("q", queuetest.Start)
	st.Must(t, stopped.Step(feedback.FeedStop, nil))
	for _, at := range []admin.Point{
		{LSN: 1}, {LSN: 4*segment + 1}, {Time: queuetest.Committed(1).Add(-time.Hour)}, {Time: f.now.Add(time.Hour)},
	} {
		for _, wanted := range []admin.NewSlot{{At: at}, onFeed(at)} {
			err := f.placer.CreateAt(t.Context(), operator, "s", wanted)
			st.Refused(t, fmt.Sprintf("%+v", wanted), err, protocol.InvalidParameterValue)
		}
	}
	for _, wanted := range []admin.NewSlot{{Feed: stopped.Slot}, {Database: "other", Publications: []string{"p"}}} {
		err := f.placer.CreateAt(t.Context(), operator, "s", wanted)
		st.Refused(t, fmt.Sprintf("%+v", wanted), err, protocol.UndefinedObject)
	}
	st.Refused(t, "the relay's own name",
		f.placer.CreateAt(t.Context(), operator, "walrelay", admin.NewSlot{}), protocol.DuplicateObject)
	f.placer.Physical = false
	st.Is(t, "without WAL", f.placer.CreateAt(t.Context(), operator, "s", admin.NewSlot{}), slots.ErrNotPhysical)
	st.Equal(t, "slots, and entries in the audit log", len(f.Slots.List())+len(f.Audited()), 0)
}

func TestCreateAtTakesTheBestFeedThatHasThePoint(t *testing.T) {
	f := newFixture(t)
	st.Must(t, f.feed.Store(func(record *catalog.Feed) { record.Key.Binary = true }))
	better := f.AddFeed("p", queuetest.End(3))
	f.Commit(better, 4, 5, f.now)

	st.Must(t, f.placer.CreateAt(t.Context(), operator, "late", onFeed(admin.Point{LSN: queuetest.End(4)})))
	st.Must(t, f.placer.CreateAt(t.Context(), operator, "early", onFeed(admin.Point{LSN: queuetest.End(1)})))

	st.Equal(t, "feeds", slices.Concat(f.Stored("late").Feeds(), f.Stored("early").Feeds()),
		[]feedback.FeedID{better.ID, f.feed.ID})
}

func TestNoSlotIsPlacedInWhatIsBeingTrimmed(t *testing.T) {
	f, early := newFixture(t), admin.Point{LSN: queuetest.End(1)}
	f.Add(st.Logical("ahead", queuetest.End(4), f.feed.ID))
	f.Add(st.Logical("dropped", early.LSN, f.feed.ID))
	f.Drop("dropped")
	defer f.Claims.BeginTrim(func(slots.Needs) map[feedback.FeedID]protocol.LSN {
		return map[feedback.FeedID]protocol.LSN{f.feed.ID: queuetest.End(3)}
	})()

	st.Refused(t, "create", f.placer.CreateAt(t.Context(), operator, "s", onFeed(early)), protocol.InvalidParameterValue)
	st.Refused(t, "rewind", f.placer.Rewind(t.Context(), operator, "ahead", early), protocol.InvalidParameterValue)
	st.Refused(t, "restore", f.placer.Restore(t.Context(), operator, "dropped", 0), protocol.InvalidParameterValue)
	st.Equal(t, "dropped slots", len(f.Slots.Dropped()), 1)
}

func TestRewindMovesAnIdleSlotBackAndTakesBackApprovals(t *testing.T) {
	f, to := newFixture(t), admin.Point{LSN: queuetest.End(1)}
	f.Add(st.Logical("s", queuetest.End(3), f.feed.ID))
	f.Add(st.Logical("moving", queuetest.End(3), f.feed.ID), feedback.SlotTakeOver)
	gate := f.Slots.Describe("s").Queue
	st.Must(t, gate.Edit(t.Context(), operator, func(d *gates.Draft) error {
		d.Approved = queuetest.End(3)
		return nil
	}))
	rewind := func(name protocol.SlotName, to admin.Point) error {
		return f.placer.Rewind(t.Context(), operator, name, to)
	}
	consumer := f.Stream("s", 0)

	st.Refused(t, "while it streams", rewind("s", to), protocol.ObjectInUse)
	consumer.Close()
	st.Refused(t, "forward", rewind("s", admin.Point{LSN: queuetest.End(4)}), protocol.InvalidParameterValue)
	st.Refused(t, "during a takeover", rewind("moving", to), protocol.ObjectNotInPrerequisiteState)
	st.Equal(t, "approved after the refusals", gate.State().Approved, queuetest.End(3))

	st.Must(t, rewind("s", to))
	st.Equal(t, "stored position", f.Stored("s").Flushed, to.LSN)
	st.Equal(t, "approved", gate.State().Approved, 0)
	st.Equal(t, "audit log", f.Audited(), []string{"rewind"})
}

func TestARestoredSlotHasItsGateAndStartsAfterWhatItsConsumerApplied(t *testing.T) {
	f := newFixture(t)
	record := st.Logical("s", queuetest.End(1), f.feed.ID)
	record.Replayed = queuetest.End(2)
	f.Add(record)
	f.Drop("s")

	st.Must(t, f.placer.Restore(t.Context(), operator, "s", 0))

	st.Equal(t, "gate", f.Stored("s").Logical.Gate, record.Logical.Gate)
	st.Equal(t, "dropped slots", len(f.Slots.Dropped()), 0)
	f.Stream("s", 0)
	st.Equal(t, "where its stream starts", f.Slots.Streams()[0].Sent, queuetest.End(2))
}

func TestOfSeveralDroppedSlotsAnOperatorMustChoose(t *testing.T) {
	f := newFixture(t)
	for _, pos := range []protocol.LSN{segment, 2 * segment, 3 * segment} {
		f.Add(st.Physical("s", pos))
		f.Drop("s")
	}
	restore := func(at protocol.LSN) error { return f.placer.Restore(t.Context(), operator, "s", at) }

	st.Refused(t, "without a position", restore(0), protocol.InvalidParameterValue)
	st.Refused(t, "with a wrong position", restore(4*segment), protocol.UndefinedObject)
	st.Must(t, restore(2*segment))
	st.Refused(t, "over the restored slot", restore(segment), protocol.DuplicateObject)

	st.Must(t, f.placer.Purge(t.Context(), operator, "s"))
	st.Is(t, "a second purge", f.placer.Purge(t.Context(), operator, "s"), slots.ErrNotHere)
	st.Equal(t, "the restored slot's position", f.Stored("s").Flushed, 2*segment)
}

func TestASlotWhoseFeedHasEndedIsNotRestored(t *testing.T) {
	f := newFixture(t)
	f.Add(st.Logical("s", queuetest.End(1), f.feed.ID))
	f.Drop("s")
	st.Must(t, f.feed.Step(feedback.FeedStop, nil))

	st.Refused(t, "restore", f.placer.Restore(t.Context(), operator, "s", 0), protocol.ObjectNotInPrerequisiteState)
}

func TestEachJobWaitsForTheMirror(t *testing.T) {
	f, waits := newFixture(t), 0
	for _, name := range []protocol.SlotName{"restored", "purged"} {
		f.Add(st.Physical(name, segment))
		f.Drop(name)
	}
	f.Mirror.Answer = func() error {
		waits++
		return nil
	}

	st.Must(t, errors.Join(
		f.placer.Create(t.Context(), nil, protocol.CreateSlot{Name: "created"}),
		f.placer.CreateAt(t.Context(), operator, "placed", admin.NewSlot{}),
		f.placer.Rewind(t.Context(), operator, "placed", admin.Point{LSN: segment}),
		f.placer.Restore(t.Context(), operator, "restored", 0),
		f.placer.Purge(t.Context(), operator, "purged"),
	))

	st.Equal(t, "waits", waits, 5)
}
