package slots

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool"
)

// LiveFeed returns the healthy feed of a key's database and publications that serves most consumers, or nil.
func (r *Registry) LiveFeed(key spool.FeedKey) *feeds.Feed {
	all := slices.DeleteFunc(r.Feeds.List(), func(f *feeds.Feed) bool { return !f.Healthy() || !samePublications(f.Key(), key) })
	if len(all) == 0 {
		return nil
	}
	return slices.MinFunc(all, byDrawbacks)
}

func samePublications(a, b spool.FeedKey) bool {
	return a.Database == b.Database && slices.Equal(a.Publications, b.Publications)
}

// BeginSalvage makes the feed that describe returns, and a slot at its beginning. With join, the slot goes on into a
// live feed, which is made if need be. describe is told where that starts, and must end the salvage there or later.
func (r *Registry) BeginSalvage(
	ctx context.Context, actor audit.Actor, name protocol.SlotName, key spool.FeedKey, join bool, describe func(liveStart protocol.LSN) (spool.Feed, error),
) (salvaged *feeds.Feed, joins protocol.SlotName, err error) {
	if err := r.claimName(ctx, name, true); err != nil {
		return nil, "", err
	}
	if join && r.LiveFeed(key) == nil {
		if err := r.createLiveFeed(ctx, key); err != nil {
			return nil, "", err
		}
	}
	unlock, err := r.holdSpool(ctx)
	if err != nil {
		return nil, "", err
	}
	defer unlock()
	var liveStart protocol.LSN
	live := r.LiveFeed(key)
	if join && live == nil {
		return nil, "", protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the live feed has failed").WithHint("Run walrelay feed list.")
	} else if join {
		liveStart, _ = live.Range()
	}
	record, err := describe(liveStart)
	if err != nil {
		return nil, "", err
	}
	if join && live.Record().History.Fork(record.History) < record.Salvage.Until {
		return nil, "", protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the live feed is on another timeline than the WAL").WithHint("Run the salvage again.")
	}
	if salvaged, err = r.Feeds.AddSalvaged(record); err != nil {
		return nil, "", err
	}
	route := feedback.Route{Feed: salvaged.ID}
	if join {
		route, joins = feedback.Route{Legs: []feedback.Leg{{Feed: salvaged.ID, Until: record.Salvage.Until}}, Feed: live.ID}, live.Slot
	}
	err = r.change(func() error {
		s := &slot{Slot: spool.Slot{
			Name: name, Phase: spool.SlotOwned, Flushed: record.Begin, InactiveSince: time.Now(),
			Logical: &spool.Subscription{Database: key.Database, Route: route, Gate: spool.NewGateID()},
		}}
		if err := r.addLocked(s); err != nil {
			return err
		}
		r.recordLocked(actor.Entry(name, audit.Create, "created the slot at %s, for a salvage with %d doubtful transactions",
			s.Flushed, len(record.Salvage.Doubtful)))
		r.tellFeedsLocked(s)
		return nil
	})
	if err != nil {
		return nil, "", errors.Join(err, salvaged.EndSalvage(nil))
	}
	return salvaged, joins, nil
}

// createLiveFeed makes a feed at the upstream's present, which lasts a minute without a slot.
func (r *Registry) createLiveFeed(ctx context.Context, key spool.FeedKey) error {
	conn, err := r.dialLogical(ctx, key)
	if err == nil {
		defer conn.Close()
		err = conn.CheckPublications(key.Publications)
	}
	seed := r.Dialer.Name() + "_salvage"
	if err == nil {
		err = conn.CreateTemporaryLogicalSlot(ctx, seed)
	}
	if err != nil {
		return protocol.Describe(err).WithHint("The salvage needs a live feed to go on into, or else an end by --to.")
	}
	return r.WhileMoving(ctx, func() error {
		feed, err := r.Feeds.Create(ctx, conn, key, feeds.Seed{Slot: seed})
		if err != nil {
			return err
		}
		return feed.KeepUntil(time.Now().Add(time.Minute))
	})
}

// EndSalvage ends the filling of a feed. After a problem, its slot never goes on into the live feed.
func (r *Registry) EndSalvage(feed *feeds.Feed, problem *protocol.Error) error {
	err := r.change(func() error {
		for _, s := range r.slots {
			if problem != nil && needs(s.Slot, feed.ID) != 0 {
				r.rerouteLocked(s, func(next *spool.Subscription) { next.Route = feedback.Route{Feed: feed.ID} })
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return feed.EndSalvage(problem)
}

// EndInterruptedSalvages deals with what a crash has left.
func (r *Registry) EndInterruptedSalvages() (err error) {
	for _, feed := range r.Feeds.List() {
		state := feed.Record().Salvage
		if _, end := feed.Range(); state != nil && state.Running && end < state.Until {
			err = errors.Join(err, r.EndSalvage(feed, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"salvage stopped at %s, and all before that is in the slot: the relay crashed", end).WithHint("Salvage the rest into another slot.")))
		} else if state != nil && state.Running {
			err = errors.Join(err, r.EndSalvage(feed, nil))
		}
	}
	return err
}
