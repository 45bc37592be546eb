package logical

import (
	"cmp"
	"context"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
)

// follow moves the feed to a newer history. What it has past the fork becomes a feed of its
// own. The cut is recorded first and the history last, so that a crash repeats the steps between.
//
// If the feed came from that very server while it was promoted, all that it has is on the new history.
func (s *source) follow(ctx context.Context, history protocol.History, sameServer bool) error {
	record := s.feed.Record()
	start, end := s.feed.Range()
	fork := history.Fork(record.History)
	switch {
	case history.Tip() <= record.History.Tip(), fork < start && !sameServer:
		return nil // The check of continuity names what is wrong.
	case sameServer:
		fork = end
	}
	unlock, err := s.feed.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	cut, err := s.recordCut(ctx, fork, end)
	if err != nil {
		return err
	}
	if cut.At != 0 {
		if err := s.setAside(ctx, cut); err != nil {
			return err
		}
		if err := s.feed.Log().Cut(cut.At); err != nil {
			return err
		}
	}
	if err := s.Forks.CutFeed(ctx, s.feed.ID, cut); err != nil {
		return err
	}
	_, end = s.feed.Range()
	s.feed.Update(func(status *feeds.Status) { status.Acknowledged = min(status.Acknowledged, end) })
	defer s.feed.EndHistory()
	return s.feed.Store(func(r *catalog.Feed) {
		r.History, r.Cut, r.WALEnds = history, feedback.Cut{}, r.WALEnds.Before(fork)
		if r.Sharing != nil {
			r.EditShares(func(sharing *catalog.Sharing) {
				for i := range sharing.Shares {
					sharing.Shares[i].Lost = 0
				}
			})
		}
		if cut.At != 0 && !r.Trimmed.Before(cut.At) { // A crash came between the record and its trim.
			r.Trimmed = feedback.Tail{}
		}
	})
}

// recordCut durably notes that the log, which ends at end, is to be cut back to a fork. It returns the
// cut, which may be that of an earlier attempt, or zero if the log has nothing past the fork.
func (s *source) recordCut(ctx context.Context, fork, end protocol.LSN) (feedback.Cut, error) {
	cut := s.feed.Record().Cut
	if fork >= end || cut.At != 0 && fork >= cut.At {
		return cut, nil
	}
	lost, err := s.feed.Log().FirstItem(ctx, fork)
	if err == nil && lost < end {
		err = s.Feeds.CheckRoomAside()
	}
	if err == nil {
		err = s.recordLosses(ctx, fork)
	}
	if err != nil {
		return cut, err
	}
	cut = feedback.Fork{Cut: cut}.With(feedback.Cut{At: fork, End: end, Lost: lost}, 0, 0).Cut
	return cut, s.feed.Store(func(r *catalog.Feed) { r.Cut = cut })
}

// recordLosses notes for each share of a shared feed where it first has an item past a fork. A share that began after
// the fork cannot tell what its slots had before.
func (s *source) recordLosses(ctx context.Context, fork protocol.LSN) (err error) {
	if s.feed.Record().Sharing == nil {
		return nil
	}
	lost := map[feedback.ShareID]protocol.LSN{}
	for _, share := range s.feed.Shares() {
		entry := share.Entry()
		lost[entry.ID] = fork
		if entry.From <= fork {
			if lost[entry.ID], err = share.FirstItem(ctx, fork); err != nil {
				return err
			}
		}
	}
	return s.feed.EditShares(func(sharing *catalog.Sharing) {
		for i, share := range sharing.Shares {
			sharing.Shares[i].Lost = min(lost[share.ID], cmp.Or(share.Lost, protocol.MaxLSN))
		}
	})
}

// setAside keeps the items past a cut for an operator: they may be the only copy of acknowledged commits.
func (s *source) setAside(ctx context.Context, cut feedback.Cut) error {
	if _, end := s.feed.Range(); cut.Lost >= end {
		return nil
	}
	var pins feeds.Pins
	defer pins.Release()
	from := s.feed.Record()
	aside, err := s.Feeds.Add(ctx, &pins, feeds.Addition{
		Record: catalog.Feed{Key: from.Key, SystemID: from.SystemID, History: from.History, Encoding: from.Encoding},
		Event:  feedback.FeedImport, Aside: true,
	})
	if err != nil {
		return err
	}
	if err := aside.CreateLog(cut.At); err != nil {
		return err
	}
	if err := s.feed.Log().CopyTo(ctx, aside.Log()); err != nil {
		return err
	}
	s.log.Warn("the new primary lacks transactions that the feed had; "+
		"they are set aside, and walrelay queue list shows them",
		zap.String("set_aside_as", string(aside.Slot)), zap.Stringer("fork", cut.At))
	return aside.Step(feedback.FeedPutAside, func(r *catalog.Feed) { r.Begin = cut.At })
}
