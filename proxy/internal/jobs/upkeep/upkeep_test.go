package upkeep

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster/clustertest"
	"github.com/walrelay/walrelay/spool/catalog"
)

// feedMirror has every feed up to a position.
type feedMirror struct{ has protocol.LSN }

func (m feedMirror) AwaitFeed(_ context.Context, _ catalog.Feed, end protocol.LSN) error {
	if end > m.has {
		return st.ErrNoMirror
	}
	return nil
}

// newKeeper returns the keeper of a relay in an outage. So a feed can be stopped, but keeps its upstream slot.
func newKeeper(t *testing.T, r *st.Relay) *Keeper {
	return &Keeper{
		Ack: feedback.AckSpool, Slots: r.Slots, Claims: r.Claims, Moves: slots.NewMoves(r.Slots), Feeds: r.Feeds,
		Streams: logical.New(logical.Options{Dialer: clustertest.Dialer(t, "walrelay"), WAL: r.Spool.WAL()}),
		Control: cluster.NewControl(clustertest.Open(t, r)), Mirror: feedMirror{has: protocol.MaxLSN}, Log: r.Log,
	}
}

// feedFrom makes a feed of the publication p that has the transactions from first up to the fifth.
func feedFrom(r *st.Relay, first protocol.XID, received time.Time) *feeds.Feed {
	feed := r.AddFeed("p", queuetest.End(first-1))
	r.Commit(feed, first, 5, received)
	return feed
}

func TestAFeedIsStoppedOnlyWhenNothingCanNeedItsUpstreamSlot(t *testing.T) {
	withLeg := func(r *st.Relay, feed *feeds.Feed, until protocol.LSN) {
		r.Add(st.Logical("s", queuetest.End(1), r.AddFeed("q", until).ID, feedback.Leg{Feed: feed.ID, Until: until}))
	}
	for name, c := range map[string]struct {
		arrange func(*st.Relay, *Keeper, *feeds.Feed)
		stops   bool
	}{
		"unused": {stops: true, arrange: func(*st.Relay, *Keeper, *feeds.Feed) {}},
		"with a slot": {arrange: func(r *st.Relay, _ *Keeper, f *feeds.Feed) {
			r.Add(st.Logical("s", queuetest.End(1), f.ID))
		}},
		"with a dropped slot": {arrange: func(r *st.Relay, _ *Keeper, f *feeds.Feed) {
			r.Add(st.Logical("s", queuetest.End(1), f.ID))
			r.Drop("s")
			st.Must(t, LingerAll(r.Slots, r.Feeds))
		}},
		"pinned by a job":    {arrange: func(_ *st.Relay, _ *Keeper, f *feeds.Feed) { new(feeds.Pins).TryAdd(f) }},
		"without the mirror": {arrange: func(r *st.Relay, _ *Keeper, _ *feeds.Feed) { r.Mirror.Leave() }},
		"with a complete leg": {stops: true, arrange: func(r *st.Relay, _ *Keeper, f *feeds.Feed) {
			withLeg(r, f, queuetest.End(5))
		}},
		"with an incomplete leg": {arrange: func(r *st.Relay, _ *Keeper, f *feeds.Feed) { withLeg(r, f, queuetest.End(6)) }},
		"with a leg that the mirror lacks": {arrange: func(r *st.Relay, k *Keeper, f *feeds.Feed) {
			withLeg(r, f, queuetest.End(5))
			k.Mirror = feedMirror{has: queuetest.End(4)}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			r := st.Open(t)
			k, feed := newKeeper(t, r), feedFrom(r, 1, time.Now())
			c.arrange(r, k, feed)

			k.tend(t.Context(), feed)

			st.Equal(t, "stopped", feed.Record().Phase != feedback.FeedReceiving, c.stops)
		})
	}
}

func TestAFeedIsRememberedUntilItsUpstreamSlotIsDropped(t *testing.T) {
	r := st.Open(t)
	k, feed := newKeeper(t, r), feedFrom(r, 1, time.Now())

	st.Equal(t, "pause", k.tend(t.Context(), feed), failurePause)

	st.Refused(t, "the feed's problem", feed.Status().Problem, protocol.ConnectionFailure)
	r.Restart()
	st.Equal(t, "phase", r.Feeds.Get(feed.ID).Record().Phase, feedback.FeedRetiring)
}

func TestARetiredFeedIsDeletedOnceNoSlotOrStreamReadsIt(t *testing.T) {
	r := st.Open(t)
	k, old, next := newKeeper(t, r), feedFrom(r, 1, time.Now()), r.AddFeed("q", queuetest.End(5))
	st.Must(t, errors.Join(old.Step(feedback.FeedStop, nil), old.Step(feedback.FeedDropSlot, nil)))
	r.Add(st.Logical("s", queuetest.End(1), next.ID, feedback.Leg{Feed: old.ID, Until: queuetest.End(5)}))
	consumer := r.Stream("s", 0)
	readAt := func(pos protocol.LSN) {
		_, err := consumer.Source(pos)
		st.Must(t, err)
	}
	deleted := func() bool {
		k.pruneRoutes()
		k.tend(t.Context(), old)
		return r.Feeds.Get(old.ID) == nil
	}

	st.Equal(t, "deleted while a slot needs it", deleted(), false)
	readAt(queuetest.End(1))
	st.Must(t, consumer.Confirm(queuetest.End(5)))
	st.Equal(t, "deleted while a stream has its log", deleted(), false)
	readAt(queuetest.End(5))
	st.Equal(t, "deleted in the end", deleted(), true)
	r.Restart() // This fails if the slot's stored route still has the feed.
}

func TestAMergeMovesSlotsAndDroppedSlotsToTheFeedWithMoreHistory(t *testing.T) {
	r, now := st.Open(t), time.Now()
	k, younger, older := newKeeper(t, r), feedFrom(r, 3, now), feedFrom(r, 1, now)
	r.Add(st.Logical("stays", queuetest.End(4), older.ID))
	r.Add(st.Logical("moves", queuetest.End(3), younger.ID))
	r.Add(st.Logical("dropped", queuetest.End(3), younger.ID))
	r.Drop("dropped")
	st.Must(t, Linger(r.Slots, r.Feeds, "dropped"))

	k.tend(t.Context(), older)
	k.tend(t.Context(), younger)

	r.Restart()
	st.Equal(t, "feeds of the slots",
		slices.Concat(r.Stored("stays").Feeds(), r.Stored("moves").Feeds(), r.Slots.Dropped()[0].Feeds()),
		[]feedback.FeedID{older.ID, older.ID, older.ID})
	st.Equal(t, "the younger feed's phase", younger.Record().Phase, feedback.FeedRetiring)
	st.Equal(t, "the survivor lingers", older.Record().KeepUntil, younger.Record().KeepUntil)
}

func TestAMergeThatWouldHarmASlotIsLeftUndone(t *testing.T) {
	for name, harm := range map[string]func(r *st.Relay, feed, survivor *feeds.Feed){
		"the survivor is not streaming": func(_ *st.Relay, _, survivor *feeds.Feed) {
			survivor.Update(func(s *feeds.Status) { s.State = feedback.StreamConnecting })
		},
		"the survivor is behind": func(r *st.Relay, feed, _ *feeds.Feed) { r.Commit(feed, 6, 6, time.Now()) },
		"a job has locked it":    func(_ *st.Relay, _, survivor *feeds.Feed) { survivor.TryLock() },
		"it is about to be trimmed": func(r *st.Relay, _, survivor *feeds.Feed) {
			r.Claims.BeginTrim(func(slots.Needs) map[feedback.FeedID]protocol.LSN {
				return map[feedback.FeedID]protocol.LSN{survivor.ID: queuetest.End(4)}
			})
		},
		"a delay would begin anew": func(r *st.Relay, _, _ *feeds.Feed) {
			st.Must(t, r.Slots.Describe("s").Queue.Edit(t.Context(), audit.Relay, func(d *gates.Draft) error {
				d.OwnDelay, d.Delay = true, 2*time.Hour
				return nil
			}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := st.Open(t)
			k, feed, survivor := newKeeper(t, r), feedFrom(r, 3, time.Now().Add(-time.Hour)), feedFrom(r, 1, time.Now())
			r.Add(st.Logical("s", queuetest.End(3), feed.ID))
			st.Equal(t, "a merge is due at first", k.survivorFor(feed) == survivor, true)
			harm(r, feed, survivor)

			k.tend(t.Context(), feed)

			st.Equal(t, "the slot's feeds", r.Stored("s").Feeds(), []feedback.FeedID{feed.ID})
			st.Equal(t, "phase", feed.Record().Phase, feedback.FeedReceiving)
		})
	}
}

func TestDroppingAFeedGivesUpItsDroppedSlotsAndNoOthers(t *testing.T) {
	r := st.Open(t)
	k, feed := newKeeper(t, r), feedFrom(r, 1, time.Now())
	r.Add(st.Logical("s", queuetest.End(1), feed.ID))
	r.Add(st.Logical("other", 100, r.AddFeed("q", 100).ID))
	st.Refused(t, "with a slot", k.Drop(t.Context(), feed), protocol.ObjectInUse)
	r.Drop("s")
	r.Drop("other")
	st.Must(t, LingerAll(r.Slots, r.Feeds))

	st.Refused(t, "in an outage", k.Drop(t.Context(), feed), protocol.ConnectionFailure)

	st.Equal(t, "phase", feed.Record().Phase, feedback.FeedRetiring)
	st.Equal(t, "dropped slots", len(r.Slots.Dropped()), 1)
	st.Equal(t, "the one that is left", r.Slots.Dropped()[0].Name, "other")
}

func TestALockedFeedKeepsNoOtherWaiting(t *testing.T) {
	r := st.Open(t)
	k, locked, unused := newKeeper(t, r), r.AddFeed("p", 100), r.AddFeed("q", 100)
	st.Must(t, errors.Join(unused.Step(feedback.FeedStop, nil), unused.Step(feedback.FeedDropSlot, nil)))
	defer locked.TryLock()()

	// A feed's history ends when it is deleted. The test hangs if that never happens.
	k.Run(unused.History())

	st.Equal(t, "feeds", len(r.Feeds.List()), 1)
	st.Equal(t, "the locked feed's phase", locked.Record().Phase, feedback.FeedReceiving)
}

func TestALogThatIsKeptForRewindsDoesNotTakeTheLastRoom(t *testing.T) {
	r := st.Open(t)
	for range feedback.MaxFeeds {
		var pins feeds.Pins
		feed, err := r.Feeds.Add(t.Context(), &pins, feeds.Addition{
			Record: catalog.Feed{Handovers: []catalog.Handover{{KeepUntil: time.Now().Add(time.Hour)}}},
			Event:  feedback.FeedImport,
		})
		st.Must(t, err)
		st.Equal(t, "phase", feed.Record().Phase, feedback.FeedRetired)
		pins.Release()
	}
	k, oldest := newKeeper(t, r), r.Feeds.List()[0]
	var running sync.WaitGroup
	deleted := oldest.History()
	running.Go(func() { k.Run(deleted) })

	forgot := (&RoomMaker{Keeper: k}).forgetForRoom(t.Context())

	running.Wait()
	st.Equal(t, "a log was given up", forgot, true)
	st.Equal(t, "feeds", r.Feeds.Count(), feedback.MaxFeeds-1)
}
