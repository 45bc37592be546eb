package feeds

import (
	"context"
	"errors"
	"slices"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// maxSetAside is how many set-aside feeds there can be. One promotion can leave one for every feed.
const maxSetAside = maxFeeds

// follow moves the feed to a newer history. What it has past the fork becomes a feed of its
// own. The cut is recorded first and the history last, so that a crash repeats the steps between.
//
// If the feed came from that very server while it was promoted, all that it has is on the new history.
func (f *Feed) follow(ctx context.Context, history protocol.History, sameServer bool) error {
	record := f.Record()
	start, end := f.Range()
	fork := history.Fork(record.History)
	switch {
	case history.Tip() <= record.History.Tip(), fork < start && !sameServer:
		return nil // Verify names what is wrong.
	case sameServer:
		fork = end
	}
	return f.set.Claims.WhileMoving(ctx, func() (err error) {
		cut := record.Cut
		if fork < end && (cut.At == 0 || fork < cut.At) {
			lost, err := f.Log().FirstItem(ctx, fork)
			if err != nil {
				return err
			}
			if lost < end {
				if err := f.set.checkRoomAside(); err != nil {
					return err
				}
			}
			cut = feedback.Fork{Cut: cut}.With(feedback.Cut{At: fork, End: end, Lost: lost}, 0, 0).Cut
			if err := f.store(func(r *spool.Feed) { r.Cut = cut }); err != nil {
				return err
			}
		}
		if cut.At != 0 {
			if err := f.setAside(ctx, cut); err != nil {
				return err
			}
			if err := f.Log().Cut(cut.At); err != nil {
				return err
			}
		}
		if err := f.set.Claims.CutFeed(ctx, f.ID, cut); err != nil {
			return err
		}
		f.update(func(s *Status) { s.Acknowledged = min(s.Acknowledged, f.Log().View().End) })
		defer f.set.Claims.FeedChanged(f.ID)
		defer f.endHistory()
		return f.store(func(r *spool.Feed) {
			r.History, r.Cut = history, feedback.Cut{}
			if cut.At != 0 && !r.Trimmed.Before(cut.At) { // A crash came between the record and its trim.
				r.Trimmed = feedback.Tail{}
			}
		})
	})
}

// checkRoomAside fails if no further feed can be set aside. None is deleted to make room, since each may be the only copy of its commits.
func (s *Set) checkRoomAside() error {
	if len(slices.DeleteFunc(s.List(), func(f *Feed) bool { return f.Record().Phase != spool.FeedSetAside })) < maxSetAside {
		return nil
	}
	return protocol.Errorf(protocol.ConfigurationLimitExceeded,
		"the feed cannot follow the new timeline, since the relay has its limit of %d feeds that were set aside", maxSetAside).
		WithHint("Read one with walrelay queue list, and remove it with walrelay feed drop.")
}

// setAside keeps the items past a cut for an operator: they may be the only copy of acknowledged commits.
func (f *Feed) setAside(ctx context.Context, cut feedback.Cut) error {
	s := f.set
	if _, end := f.Range(); cut.Lost >= end {
		return nil
	}
	id, err := s.Spool.Catalog().NextFeedID()
	if err != nil {
		return err
	}
	// Until it is whole it is a retired feed, which a crash leaves to be deleted.
	from := f.Record()
	record := spool.Feed{ID: id, Key: from.Key, Phase: spool.FeedRetired, SystemID: from.SystemID, History: from.History, Encoding: from.Encoding}
	if err := s.Spool.Catalog().AddFeed(record); err != nil {
		return err
	}
	aside := s.add(record)
	record.Begin = cut.At
	log, err := s.Spool.CreateFeedLog(record)
	if err != nil {
		return err
	}
	if err := f.Log().CopyTo(ctx, log); err != nil {
		return errors.Join(err, log.Close())
	}
	aside.log.Store(log)
	f.logger.Warn("the new primary lacks transactions that the feed had; they are set aside, and walrelay queue list shows them",
		zap.String("set_aside_as", string(aside.Slot)), zap.Stringer("fork", cut.At))
	return aside.store(func(r *spool.Feed) { r.Phase, r.Begin = spool.FeedSetAside, cut.At })
}
