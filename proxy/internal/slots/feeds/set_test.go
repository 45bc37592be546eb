package feeds_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
)

var creation = feeds.Addition{Event: feedback.FeedCreate}

func add(t *testing.T, r *st.Relay, addition feeds.Addition) (*feeds.Feed, error) {
	var pins feeds.Pins
	defer pins.Release()
	return r.Feeds.Add(t.Context(), &pins, addition)
}

func fail(s *feeds.Status) { s.Failure = protocol.Errorf(protocol.InternalError, "failed") }

func TestANewFeedIsPinnedBeforeAnyoneCanRetireIt(t *testing.T) {
	r := st.Open(t)
	r.Mirror.Answer = func() error {
		st.Equal(t, "locked during the wait for the mirror", r.Feeds.List()[0].TryLock() != nil, false)
		return nil
	}
	var pins feeds.Pins

	feed, err := r.Feeds.Add(t.Context(), &pins, feeds.Addition{Event: feedback.FeedCreate, Wait: commit.Mirrored})

	st.Must(t, err)
	st.Equal(t, "pinned", pins.Has(feed), true)
}

func TestARefusedFeedLeavesNothing(t *testing.T) {
	r, taken := st.Open(t), errors.New("the name is taken")
	r.Mirror.Leave()

	_, err := add(t, r, feeds.Addition{Event: feedback.FeedCreate, Wait: commit.Confirmed})
	st.Is(t, "without the mirror", err, st.ErrNoMirror)
	refuseName := func(protocol.SlotName) error { return taken }
	_, err = add(t, r, feeds.Addition{Event: feedback.FeedCreate, CheckName: refuseName})
	st.Is(t, "with a name that is taken", err, taken)
	st.Equal(t, "feeds", len(r.Feeds.List()), 0)

	r.RestartReadOnly()
	_, err = add(t, r, creation)
	st.Equal(t, "refused by the catalog", err != nil, true)
	st.Equal(t, "feeds after a restart", len(r.Feeds.List()), 0)
}

func TestFeedsAndFeedsSetAsideHaveALimitEach(t *testing.T) {
	const limit = 64
	r := st.Open(t)
	for range limit {
		_, err := add(t, r, creation)
		st.Must(t, err)
	}
	_, err := add(t, r, creation)
	st.Refused(t, "one feed too many", err, protocol.ConfigurationLimitExceeded)

	for range limit {
		st.Must(t, r.Feeds.CheckRoomAside())
		aside, err := add(t, r, feeds.Addition{Event: feedback.FeedImport, Aside: true})
		st.Must(t, err)
		st.Must(t, aside.Step(feedback.FeedPutAside, nil))
	}
	st.Refused(t, "one too many aside", r.Feeds.CheckRoomAside(), protocol.ConfigurationLimitExceeded)

	st.Must(t, r.Feeds.Delete(r.Feeds.Get(1), feedback.FeedAbandon))
	_, err = add(t, r, creation)
	st.Is(t, "a feed in the place of a deleted one", err, nil)
}

func TestAFeedGoesThroughItsPhasesInOrder(t *testing.T) {
	r := st.Open(t)
	feed := r.AddFeed("p", 100)
	r.Commit(feed, 1, 2, time.Now())

	st.Refused(t, "a step out of order", feed.Step(feedback.FeedDropSlot, func(f *catalog.Feed) { f.Begin = 1 }),
		protocol.InternalError)
	st.Equal(t, "what that step would have changed", feed.Record().Begin, 100)
	st.Refused(t, "deleting a feed with a slot", r.Feeds.Delete(feed, feedback.FeedDelete), protocol.InternalError)
	st.Must(t, feed.Step(feedback.FeedStop, nil))
	r.Restart()
	feed = r.Feeds.Get(feed.ID)
	start, end := feed.Range()
	st.Equal(t, "range after a restart", []protocol.LSN{start, end}, []protocol.LSN{100, queuetest.End(2)})
	st.Equal(t, "healthy after the stop", feed.Healthy(), false)

	history := feed.History()
	st.Must(t, errors.Join(feed.Step(feedback.FeedDropSlot, nil), r.Feeds.Delete(feed, feedback.FeedDelete)))
	st.Is(t, "its readers' context", history.Err(), context.Canceled)
	st.Must(t, feed.WithLog(func(*feedlog.Log) error { return errors.New("the log is still there") }))
	r.Restart()
	st.Equal(t, "feeds in the end", len(r.Feeds.List()), 0)
	st.Equal(t, "the next feed's number", r.AddFeed("p", 100).ID, feed.ID+1)
}

func TestAStepThatIsNotStoredDoesNotCount(t *testing.T) {
	r := st.Open(t)
	id := r.AddFeed("p", 100).ID
	r.RestartReadOnly()

	err := r.Feeds.Get(id).Step(feedback.FeedStop, nil)

	st.Equal(t, "the step failed", err != nil, true)
	st.Equal(t, "phase", r.Feeds.Get(id).Record().Phase, feedback.FeedReceiving)
}

func TestADivergedFeedHasFailedAfterARestartToo(t *testing.T) {
	r := st.Open(t)
	problem := protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the upstream has another history")
	st.Must(t, r.AddFeed("p", 100).Store(func(f *catalog.Feed) { f.Diverged = &feedback.Divergence{Problem: problem} }))

	r.Restart()

	st.Equal(t, "healthy feeds", len(r.Feeds.Healthy(st.Key("p"))), 0)
}

func TestAFeedContinuesAnotherOnlyOnAHistoryThatIsProved(t *testing.T) {
	forkAt := func(pos protocol.LSN) func(*catalog.Feed) {
		return func(f *catalog.Feed) { f.History = protocol.History{{ID: 1}, {ID: 2, Begin: pos}} }
	}
	r := st.Open(t)
	old, next := r.AddFeed("p", 100), r.AddFeed("p", 100)
	r.Commit(old, 1, 2, time.Now())

	st.Must(t, next.Store(forkAt(queuetest.End(2)-1)))
	st.Equal(t, "after a fork within the old feed", next.Continues(old), false)
	st.Must(t, next.Store(forkAt(queuetest.End(2))))
	st.Equal(t, "after a fork at its end", next.Continues(old), true)

	r.Restart()
	old, next = r.Feeds.Get(old.ID), r.Feeds.Get(next.ID)
	next.Proof.Begin("")
	st.Equal(t, "before a server has shown the old history", next.Continues(old), false)
	old.Proof.Renew()
	st.Equal(t, "once one has", next.Continues(old), true)
	st.Must(t, next.Store(func(f *catalog.Feed) { f.SystemID++ }))
	st.Equal(t, "on another cluster", next.Continues(old), false)
}

func TestATrimRecordsTheLastItemsThatGo(t *testing.T) {
	r := st.Open(t)
	feed := r.AddFeed("p", queuetest.Start)
	r.Commit(feed, 1, 3, time.Now())
	before, err := feed.Tail(t.Context(), feed.Log(), 0, queuetest.End(2))
	st.Must(t, err)

	st.Must(t, feed.Trim(t.Context(), feed.Log(), queuetest.End(2)))

	r.Restart()
	feed = r.Feeds.Get(feed.ID)
	after, err := feed.Tail(t.Context(), feed.Log(), 0, queuetest.End(2))
	st.Must(t, err)
	st.Equal(t, "start", feed.Cover().Start, queuetest.End(2))
	st.Equal(t, "the tail has items", len(before.Items) > 0, true)
	st.Equal(t, "the tail after the trim", after, before)
}

func TestAwaitEndsWhenTheFeedArrivesOrStopsGrowing(t *testing.T) {
	for name, event := range map[string]func(*st.Relay, *feeds.Feed){
		"arrives": func(r *st.Relay, f *feeds.Feed) { r.Commit(f, 1, 2, time.Now()) },
		"fails":   func(_ *st.Relay, f *feeds.Feed) { f.Update(fail) },
		"pauses": func(_ *st.Relay, f *feeds.Feed) {
			f.Update(func(s *feeds.Status) { s.State = feedback.StreamPaused })
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := st.Open(t)
			feed := r.AddFeed("p", queuetest.Start)
			var waiter sync.WaitGroup
			waiter.Go(func() {
				feed.Await(t.Context(), queuetest.End(2))
				_, end := feed.Range()
				st.Equal(t, "gave up on a growing feed", feed.Cover().Verified && end < queuetest.End(2), false)
			})

			event(r, feed)

			waiter.Wait() // The test hangs if the wait goes on.
		})
	}
}

func TestAFeedStaysIfItsDeletionIsNotStored(t *testing.T) {
	r := st.Open(t)
	feed := r.AddFeed("p", 100)
	st.Must(t, errors.Join(feed.Step(feedback.FeedStop, nil), feed.Step(feedback.FeedDropSlot, nil)))
	r.RestartReadOnly()

	err := r.Feeds.Delete(r.Feeds.Get(feed.ID), feedback.FeedDelete)

	st.Equal(t, "the deletion failed", err != nil, true)
	st.Equal(t, "feeds", len(r.Feeds.List()), 1)
}

// Retention holds no pin, and stores the feed's record after it has read the log.
func TestALateWriteDoesNotBringADeletedFeedBack(t *testing.T) {
	r := st.Open(t)
	feed := r.AddFeed("p", 100)
	st.Must(t, errors.Join(feed.Step(feedback.FeedStop, nil), feed.Step(feedback.FeedDropSlot, nil)))
	st.Must(t, r.Feeds.Delete(feed, feedback.FeedDelete))

	refused := feed.KeepUntil(time.Now()) != nil

	records, err := r.Spool.Catalog().Feeds()
	st.Must(t, err)
	st.Equal(t, "the write is refused", refused, true)
	st.Equal(t, "records without a log", len(records), 0)
}
