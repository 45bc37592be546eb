package salvage

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
)

// liveFeeds returns the healthy feeds of the job's database and publications. Those that suit the most consumers come
// first.
func (j *job) liveFeeds() []*feeds.Share {
	live := slices.DeleteFunc(j.Feeds.Open(), func(f *feeds.Share) bool {
		return !f.Healthy() || !f.Key().SamePublications(j.key) || f.Key().TwoPhaseAt != 0
	})
	slices.SortStableFunc(live, feeds.ByDrawbacks)
	return live
}

// pinLiveFeed pins and returns the live feed that the salvaged slot continues on. If there is none, it creates one at
// the upstream's current position, which is kept for a minute even without a slot.
func (j *job) pinLiveFeed(ctx context.Context, pins *feeds.Pins) (*feeds.Share, error) {
	if live, err := pins.AddBest(ctx, j.liveFeeds); live != nil || err != nil {
		return live, err
	}
	seed := j.Dialer.Name() + "_salvage"
	conn, err := j.Control.Logical(ctx, j.key)
	if err == nil {
		defer conn.Close()
		err = conn.CheckPublications(j.key.Publications)
	}
	if err == nil {
		err = conn.CreateTemporaryLogicalSlot(ctx, seed)
	}
	if err != nil {
		return nil, protocol.Describe(err).WithHint("The salvage needs a live feed to go on into, or else an end by --to.")
	}
	live, err := j.Creator.Create(ctx, pins, conn.Conn, j.key, upkeep.Seed{Slot: seed})
	if err != nil {
		return nil, err
	}
	return live.Share(0), live.KeepUntil(time.Now().Add(time.Minute))
}

// target is the feed that a salvage fills.
type target struct {
	feed *feeds.Feed
	// joins names the live feed that the salvaged slot continues on, if any.
	joins  protocol.SlotName
	doubts []*doubt
}

// createTarget makes the feed that is to be filled, and a slot at its beginning. If joins is set, the slot continues on
// a live feed after that one.
func (j *job) createTarget(ctx context.Context, joins bool) (t target, err error) {
	if err := j.Placer.CheckName(ctx, j.name); err != nil {
		return t, err
	}
	var pins feeds.Pins
	defer pins.Release()
	var (
		live      *feeds.Share
		liveStart protocol.LSN
	)
	if joins {
		if live, err = j.pinLiveFeed(ctx, &pins); err != nil {
			return t, err
		}
		// The slot's stream has not begun, so nothing else would keep the live feed's start from being trimmed.
		var end func()
		liveStart, end = j.Claims.Reserve(live.ID)
		defer end()
		liveStart = max(liveStart, live.Entry().From)
	}
	record, doubts, err := j.describe(ctx, liveStart)
	if err != nil {
		return t, err
	}
	if joins && live.Record().History.Fork(record.History) < record.Salvage.Until {
		return t, refuse("the live feed is on another timeline than the WAL").WithHint("Run the salvage again.")
	}
	if t.feed, err = j.addFeed(ctx, &pins, record); err != nil {
		return t, err
	}
	route := feedback.Route{Feed: t.feed.ID}
	if joins {
		route = live.Ref().Route()
		route.Legs = []feedback.Leg{{Feed: t.feed.ID, Until: record.Salvage.Until}}
		t.joins = live.Slot
	}
	if err := j.addSlot(ctx, record, route); err != nil {
		return t, errors.Join(err, endFilling(t.feed, nil))
	}
	t.doubts = doubts
	return t, nil
}

// addFeed makes a feed that has no upstream slot. Until the feed has a log it counts as retired, so it is deleted after
// a crash.
func (j *job) addFeed(ctx context.Context, pins *feeds.Pins, described catalog.Feed) (*feeds.Feed, error) {
	record := described
	record.Begin, record.Salvage = 0, nil
	feed, err := j.Feeds.Add(ctx, pins, feeds.Addition{Record: record, Event: feedback.FeedImport})
	if err == nil {
		err = feed.CreateLog(described.Begin)
	}
	if err != nil {
		return nil, err
	}
	return feed, feed.Store(func(r *catalog.Feed) { r.Begin, r.Salvage = described.Begin, described.Salvage })
}

func (j *job) addSlot(ctx context.Context, feed catalog.Feed, route feedback.Route) error {
	return j.Slots.Update(ctx, commit.Local, func(tx *slots.Tx) error {
		tx.Audit(j.actor.Entry(j.name, audit.Create, "created the slot at %s, for a salvage with %d doubtful transactions",
			feed.Begin, len(feed.Salvage.Doubtful)))
		_, err := tx.Add(catalog.Slot{
			Name: j.name, Flushed: feed.Begin,
			Logical: &catalog.Subscription{Database: j.key.Database, Route: route, Gate: catalog.NewGateID()},
		}, feedback.SlotCreate)
		return err
	})
}

// end finishes the filling of a feed. If there was a problem, the feed's slots are cut off from the live feed, because
// they would skip changes.
func (s *Salvager) end(feed *feeds.Feed, problem *protocol.Error) error {
	if problem != nil {
		err := s.Slots.Update(context.Background(), commit.Local, func(tx *slots.Tx) error {
			for _, d := range tx.Where(func(slot catalog.Slot) bool { return slot.Needs(feed.ID) != 0 }) {
				d.Reroute(func(next *catalog.Subscription) { next.Route = feedback.Route{Feed: feed.ID} })
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return endFilling(feed, problem)
}

// endFilling records that a salvaged feed gets no more items. Its consumers get the problem, if any, once they have
// drained the feed.
func endFilling(feed *feeds.Feed, problem *protocol.Error) error {
	ended := *feed.Record().Salvage
	ended.Running, ended.Problem = false, problem
	if err := feed.Store(func(r *catalog.Feed) { r.Salvage = &ended }); err != nil {
		return err
	}
	feed.Update(func(s *feeds.Status) { s.Failure = problem })
	return nil
}

// EndInterrupted finishes the salvages that were running when the relay crashed.
func (s *Salvager) EndInterrupted() (err error) {
	for _, feed := range s.Feeds.List() {
		state := feed.Record().Salvage
		if state == nil || !state.Running {
			continue
		}
		var problem *protocol.Error
		if _, end := feed.Range(); end < state.Until {
			problem = refuse("salvage stopped at %s, and all before that is in the slot: the relay crashed", end).
				WithHint("Salvage the rest into another slot.")
		}
		err = errors.Join(err, s.end(feed, problem))
	}
	return err
}
